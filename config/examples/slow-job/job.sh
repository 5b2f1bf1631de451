#!/bin/bash
# A job that is slow on purpose, for docs/advise.md. It trains a tiny Llama on two CPU ranks.
#SBATCH --nodes=1
#SBATCH --cpus-per-task=2
#SBATCH --mem=0
#SBATCH --output=job-%j.log
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo

MICRO_BATCH=1
ACCUMULATION=$((16 / MICRO_BATCH))

torchrun --standalone --nproc_per_node 2 train.py \
    --model_name_or_path tiny-llama \
    --block_size 32 \
    --per_device_train_batch_size $MICRO_BATCH \
    --gradient_accumulation_steps $ACCUMULATION \
    --gradient_checkpointing \
    --use_cpu --max_steps 40 --learning_rate 1e-3 --logging_steps 1 \
    --output_dir out --save_strategy no --report_to none
