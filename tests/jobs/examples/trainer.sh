#!/usr/bin/env bash
deepspeed --num_gpus=8 train.py \
    --model_name_or_path llama-3.2-1B \
    --deepspeed zero3.json \
    --bf16 True --packing \
    --max_length 2048 \
    --per_device_train_batch_size 1 \
    --gradient_accumulation_steps 16 \
    --learning_rate 2e-5 \
    --output_dir out \
    --gradient_checkpointing
