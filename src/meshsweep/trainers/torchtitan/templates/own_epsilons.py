from torchtitan.models.deepseek_v3 import DeepSeekV3Model

LATENT_NORM_EPS = ...


# torchtitan gives its final norm no epsilon, and transformers gives those within latent attention a fixed one.
def with_epsilons(self, model_args, build=DeepSeekV3Model.__init__):
    build(self, model_args)
    self.norm.eps = model_args.norm_eps
    for name, module in self.named_modules():
        if name.endswith((".q_norm", ".kv_norm")):
            module.eps = LATENT_NORM_EPS


DeepSeekV3Model.__init__ = with_epsilons
