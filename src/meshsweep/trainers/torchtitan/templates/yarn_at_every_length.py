from torchtitan.models.deepseek_v3 import DeepSeekV3ModelArgs


# torchtitan applies YaRN only to sequences beyond the model's first context, and transformers applies it to all.
class ModelArgs(DeepSeekV3ModelArgs):
    def update_from_config(self, job_config, **options):
        super().update_from_config(job_config, **options)
        self.max_seq_len = max(self.max_seq_len, self.original_seq_len + 1)
