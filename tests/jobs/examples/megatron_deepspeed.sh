#!/bin/bash
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
set -eu
TP_SIZE=8
PP_SIZE=4
MICRO_BATCH=1
BATCH=512
STAGE=1
config="./ds.$SLURM_JOB_ID.json"

cat <<EOT > $config
{
  "train_micro_batch_size_per_gpu": $MICRO_BATCH,
  "train_batch_size": $BATCH,
  "zero_optimization": {"stage": $STAGE},
  "fp16": {"enabled": true}
}
EOT

GPT_ARGS="
    --num-layers 40
    --hidden-size 5120
    --num-attention-heads 40
    --seq-length 2048
    --vocab-size 50257
    --micro-batch-size $MICRO_BATCH
    --global-batch-size $BATCH
    --checkpoint-activations
    --fp16
    "
export LAUNCHER="python -u -m torch.distributed.run --nproc_per_node 8 --nnodes $SLURM_NNODES --node_rank \$SLURM_PROCID"
export CMD="`pwd`/pretrain_gpt.py --tensor-model-parallel-size $TP_SIZE --pipeline-model-parallel-size $PP_SIZE \
    $(echo $GPT_ARGS) --deepspeed --deepspeed_config $config --zero-stage $STAGE"
echo $CMD
srun --jobid $SLURM_JOB_ID bash -c "$LAUNCHER $CMD" 2>&1 | tee -a log.txt
