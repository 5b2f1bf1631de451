"""Models that can be named in a config."""

from meshsweep.spec.model import Shape

# Layers, hidden size, heads, feed-forward size, vocabulary, key-value heads.
MODELS = {
    "llama-tiny": Shape(4, 64, 4, 176, 512, 2),
    "llama-tiny-tied": Shape(4, 64, 4, 176, 512, 2, tie_word_embeddings=True),
    "llama-mini": Shape(6, 256, 8, 704, 4096, 4),
    "llama-3.2-1B": Shape(16, 2048, 32, 8192, 128256, 8, tie_word_embeddings=True),
    "llama-3.2-3B": Shape(28, 3072, 24, 8192, 128256, 8, tie_word_embeddings=True),
    "llama-3.1-8B": Shape(32, 4096, 32, 14336, 128256, 8),
    "llama-3.1-70B": Shape(80, 8192, 64, 28672, 128256, 8),
    "llama-3.1-405B": Shape(126, 16384, 128, 53248, 128256, 8),
    # The shapes that Hugging Face measured for the Ultra-Scale Playbook.
    "playbook-1B": Shape(16, 2048, 32, 8192, 131072, tie_word_embeddings=True),
    "playbook-3B": Shape(28, 3072, 32, 8192, 131072, tie_word_embeddings=True),
    "playbook-8B": Shape(32, 4096, 32, 14336, 131072),
    "playbook-80B": Shape(80, 8192, 64, 28672, 131072),
    "playbook-469B": Shape(126, 16384, 128, 53248, 131072),
}
# A size names one Llama 3.x shape, so the version may be left out.
MODELS |= {f"llama-{name.split('-')[2]}": shape for name, shape in MODELS.items() if name.startswith("llama-3.")}
