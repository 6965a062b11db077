"""Two small pretrained BERT encoders, run in numpy: one embeds names, and one predicts entailment between them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import LabelsetsError
from ..utils.extras import require_extra
from ..utils.progress import show_progress

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ENTAILMENT_MODEL = "cross-encoder/nli-MiniLM2-L6-H768"
BATCH_SIZE = 64
MAX_TOKENS = 64


def embed_texts(texts: Sequence[str]) -> np.ndarray:
    """Return a unit vector for each text."""
    model = load_encoder(EMBEDDING_MODEL)
    vectors = np.empty((len(texts), model.config["hidden_size"]), np.float32)
    for rows, states in model.encode_texts(texts, "Embedding names"):
        vectors[rows] = states.mean(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def predict_entailment(pairs: Sequence[tuple[str, str]]) -> np.ndarray:
    """Return the probability that the first text of each pair implies the second."""
    model = load_encoder(ENTAILMENT_MODEL)
    probabilities = np.empty(len(pairs), np.float32)
    for rows, states in model.encode_texts(pairs, "Comparing names", first_token_only=True):
        logits = model.linear(np.tanh(model.linear(states[:, 0], "classifier.dense")), "classifier.out_proj")
        probabilities[rows] = _softmax(logits)[:, model.config["label2id"]["entailment"]]
    return probabilities


class Encoder:
    """BERT or RoBERTa. Shapes are B texts, T tokens and D channels."""

    def __init__(self, name: str) -> None:
        with require_extra("match"):
            from safetensors.numpy import load_file
            from tokenizers import Tokenizer

        self.config = json.loads(_fetch_file(name, "config.json").read_bytes())
        weights = load_file(_fetch_file(name, "model.safetensors"))
        self.weights = {key.removeprefix("roberta."): value for key, value in weights.items()}
        # transformers requires tokenizers 0.x, whose API differs from 1.x's. Both read these options from the JSON.
        truncation = {"max_length": MAX_TOKENS, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
        definition = json.loads(_fetch_file(name, "tokenizer.json").read_bytes())
        tokenizer = Tokenizer.from_str(json.dumps(definition | {"padding": None, "truncation": truncation}))
        self.tokenizer: Any = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def encode_texts(
        self, texts: Sequence[str | tuple[str, str]], title: str, first_token_only: bool = False
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yield rows of `texts` and their states [B, T, D]. Texts are batched by length, so none needs padding."""
        tokens = [encoding.ids for encoding in self.tokenizer.encode_batch(list(texts))]
        rows_by_length = defaultdict(list)
        for row, ids in enumerate(tokens):
            rows_by_length[len(ids)].append(row)
        with show_progress(title, len(texts)) as advance:
            for rows in rows_by_length.values():
                for start in range(0, len(rows), BATCH_SIZE):
                    batch = rows[start : start + BATCH_SIZE]
                    yield batch, self._forward(np.array([tokens[row] for row in batch]), first_token_only)
                    advance(len(batch))

    def linear(self, x: np.ndarray, name: str) -> np.ndarray:
        flat = x.reshape(-1, x.shape[-1]) @ self.weights[f"{name}.weight"].T  # one product for the batch, not per text
        flat += self.weights[f"{name}.bias"]
        return flat.reshape(*x.shape[:-1], -1)

    def _forward(self, ids: np.ndarray, first_token_only: bool) -> np.ndarray:
        start = self.config["pad_token_id"] + 1 if self.config["model_type"] == "roberta" else 0
        x = self.weights["embeddings.word_embeddings.weight"][ids]
        x += self.weights["embeddings.position_embeddings.weight"][start : start + ids.shape[1]]
        x = self._layer_norm(x + self.weights["embeddings.token_type_embeddings.weight"][0], "embeddings")
        for index in range(layer_count := self.config["num_hidden_layers"]):
            queries = x[:, :1] if first_token_only and index == layer_count - 1 else x
            x = self._forward_layer(queries, x, f"encoder.layer.{index}")
        return x

    def _forward_layer(self, x: np.ndarray, context: np.ndarray, name: str) -> np.ndarray:
        def project_heads(states: np.ndarray, role: str) -> np.ndarray:
            projected = self.linear(states, f"{name}.attention.self.{role}")
            return projected.reshape(*states.shape[:2], self.config["num_attention_heads"], -1).swapaxes(1, 2)

        query, key, value = project_heads(x, "query"), project_heads(context, "key"), project_heads(context, "value")
        heads = (_softmax(query @ key.swapaxes(2, 3) * query.shape[-1] ** -0.5) @ value).swapaxes(1, 2).reshape(x.shape)
        x = self._layer_norm(x + self.linear(heads, f"{name}.attention.output.dense"), f"{name}.attention.output")
        hidden = _gelu(self.linear(x, f"{name}.intermediate.dense"))
        return self._layer_norm(x + self.linear(hidden, f"{name}.output.dense"), f"{name}.output")

    def _layer_norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = x - x.mean(axis=-1, keepdims=True)
        x /= np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.config["layer_norm_eps"])
        return x * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]


load_encoder = cache(Encoder)


def _fetch_file(model: str, file_name: str) -> Path:
    """Prefer the local Hugging Face cache, so that only the first use needs network access."""
    with require_extra("match"):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(model, file_name), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(model, file_name))
    except Exception as error:  # huggingface_hub also lets the errors of its HTTP library propagate
        message = f"cannot download {file_name} of {model} from Hugging Face ({type(error).__name__})"
        raise LabelsetsError(f"{message}; run once with network access, or pass --spelling-only") from error


def _softmax(x: np.ndarray) -> np.ndarray:
    x = np.exp(x - x.max(axis=-1, keepdims=True))
    return x / x.sum(axis=-1, keepdims=True)


def _gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(x * (0.7978846 + 0.0356774 * x * x)))
