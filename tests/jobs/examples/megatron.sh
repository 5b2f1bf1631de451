#!/bin/bash
#SBATCH --job-name=llama8b
#SBATCH --nodes=4 --gres=gpu:8
#SBATCH -p training
#SBATCH --account lab  # who pays
#SBATCH --reservation=autumn

source ~/venv/bin/activate
export CUDA_DEVICE_MAX_CONNECTIONS=1
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
SIZE=${SIZE:-8B}
if [ -z "$DATA" ]; then
    echo "Set DATA to the prefix of the dataset."
    exit 1
fi

if [ "$SIZE" = 8B ]; then
    LAYERS=32; HIDDEN=4096; FFN=14336; HEADS=32
elif [ "$SIZE" = 70B ]; then
    LAYERS=80; HIDDEN=8192; FFN=28672; HEADS=64
else
    exit 1
fi

TP=8  # as many as a node has
PP=2
MICRO=1
GLOBAL=$((MICRO * 256))

MODEL=(
    --num-layers $LAYERS --hidden-size $HIDDEN --ffn-hidden-size $FFN
    --num-attention-heads $HEADS --group-query-attention --num-query-groups 8
    --swiglu --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --untie-embeddings-and-output-weights
    --seq-length 4096 --max-position-embeddings 8192
    --tokenizer-type NullTokenizer --vocab-size 128256
)
TRAINING="--micro-batch-size $MICRO \
    --global-batch-size $GLOBAL \
    --bf16 --lr 3e-4 --train-iters 1000 \
    --recompute-granularity full \
    --recompute-method uniform \
    --recompute-num-layers 1 \
    --use-distributed-optimizer"
[ -d checkpoints ] && TRAINING="$TRAINING --load checkpoints"

srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 --rdzv_endpoint $MASTER_ADDR:29500 \
    pretrain_gpt.py "${MODEL[@]}" $TRAINING \
    --tensor-model-parallel-size $TP \
    --pipeline-model-parallel-size $PP \
    --data-path $DATA --save checkpoints/tp$TP
