# The largest image that ViT-Large can take on 8 to 32 H100s, under each kind of context parallelism.
system: h100-sxm
experiments:
  long-vit:
    model: {base: vit-large, name: vit-large, pooling: mean, positions: sinusoidal}
    image_size: 2048
    dp: 1
    tp: 1
    pp: 1
    cp: [8, 16, 32]
    cp_mode: [ulysses, ring, hybrid]
    zero_stage: 1
    global_batch_size: 1
    steps: 3
    longest: image_size
