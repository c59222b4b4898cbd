"""Runs DistilGPT2 in numpy. Its key-value cache is the sequence's state, so the server can move it."""

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import shoal

LAYERS, HEADS = 6, 12


class DistilGpt2(shoal.Model):
    """A language model that returns the most likely next token at each step of a sequence."""

    def load(self, context):
        weights = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
        self.weights = {name.removeprefix("transformer."): array for name, array in weights.items()}

    def infer(self, inputs):
        tokens, past = inputs["tokens"], inputs["past"]
        positions = past.shape[-2] + np.arange(tokens.shape[1])
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][positions]
        present = []
        for layer in range(LAYERS):
            attended, cache = self.attend(f"h.{layer}.attn", self.norm(f"h.{layer}.ln_1", x), past[:, layer], positions)
            x = x + attended
            hidden = self.dense(f"h.{layer}.mlp.c_fc", self.norm(f"h.{layer}.ln_2", x))
            gelu = 0.5 * hidden * (1 + np.tanh(0.7978845608 * (hidden + 0.044715 * hidden**3)))
            x = x + self.dense(f"h.{layer}.mlp.c_proj", gelu)
            present.append(cache)
        logits = self.norm("ln_f", x[:, -1]) @ self.weights["wte.weight"].T
        return {"next_token": logits.argmax(axis=-1, keepdims=True), "present": np.stack(present, axis=1)}

    def attend(self, name, x, past, positions):
        rows, length, width = x.shape
        projected = self.dense(f"{name}.c_attn", x).reshape(rows, length, 3, HEADS, -1).transpose(0, 2, 3, 1, 4)
        cache = np.concatenate([past, projected[:, 1:]], axis=-2)
        scores = projected[:, 0] @ cache[:, 0].swapaxes(-1, -2) / (width // HEADS) ** 0.5
        scores[..., positions[:, None] < np.arange(cache.shape[-2])] = -np.inf
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = shares / shares.sum(axis=-1, keepdims=True) @ cache[:, 1]
        return self.dense(f"{name}.c_proj", mixed.swapaxes(1, 2).reshape(x.shape)), cache

    def dense(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        standard = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
        return standard * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]
