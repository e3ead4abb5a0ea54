"""Conversion of Granite's safetensors checkpoint to an 8-bit GGUF file, without torch."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

_GGML_NAME_BY_CHECKPOINT_NAME = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "shared_mlp.output_linear": "ffn_down",
}
_ROWS_PER_CHUNK = 4096  # Bounds memory use: the embedding table is 400 MB as float32.


def convert_to_gguf(checkpoint_directory: Path, output_path: Path) -> None:
    config = json.loads((checkpoint_directory / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output_path, "granite", use_temp_file=True)
    _add_hyperparameters(writer, config)
    _add_tokenizer(writer, checkpoint_directory, config)
    quantization_type = gguf.GGMLQuantizationType.Q8_0
    for name, bits in _iter_tensors(checkpoint_directory / "model.safetensors", config):
        if bits.ndim == 1:
            writer.add_tensor(f"{name}.weight", _convert_to_float32(bits))
        else:
            chunks = np.array_split(bits, math.ceil(len(bits) / _ROWS_PER_CHUNK))
            quantized = np.concatenate(
                [gguf.quantize(_convert_to_float32(chunk), quantization_type) for chunk in chunks]
            )
            writer.add_tensor(f"{name}.weight", quantized, raw_dtype=quantization_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_hyperparameters(writer: Any, config: dict[str, Any]) -> None:
    for add_value, config_key in [
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "shared_intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_attention_scale, "attention_multiplier"),
        (writer.add_embedding_scale, "embedding_multiplier"),
        (writer.add_residual_scale, "residual_multiplier"),
        (writer.add_logit_scale, "logits_scaling"),
        (writer.add_bos_token_id, "bos_token_id"),
        (writer.add_eos_token_id, "eos_token_id"),
        (writer.add_pad_token_id, "pad_token_id"),
    ]:
        add_value(config[config_key])


def _add_tokenizer(writer: Any, checkpoint_directory: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((checkpoint_directory / "tokenizer.json").read_bytes())
    tokens = {token_id: (text, gguf.TokenType.NORMAL) for text, token_id in tokenizer["model"]["vocab"].items()}
    for added_token in tokenizer["added_tokens"]:
        token_type = gguf.TokenType.CONTROL if added_token["special"] else gguf.TokenType.USER_DEFINED
        tokens[added_token["id"]] = (added_token["content"], token_type)
    token_texts, token_types = zip(*(tokens[token_id] for token_id in range(config["vocab_size"])), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx")
    writer.add_token_list(token_texts)
    writer.add_token_types(token_types)
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template((checkpoint_directory / "chat_template.jinja").read_text(encoding="utf-8"))


def _iter_tensors(path: Path, config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each tensor's ggml name and its raw BF16 bits in ggml's layout."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()

    def read_tensor(name: str) -> Any:
        entry = header[f"model.{name}.weight"]
        return np.memmap(path, "<u2", "r", data_start + entry["data_offsets"][0], tuple(entry["shape"]))

    head_counts = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    yield "token_embd", read_tensor("embed_tokens")
    yield "output_norm", read_tensor("norm")
    for layer_index in range(config["num_hidden_layers"]):
        for checkpoint_name, ggml_name in _GGML_NAME_BY_CHECKPOINT_NAME.items():
            bits = read_tensor(f"layers.{layer_index}.{checkpoint_name}")
            if ggml_name in head_counts:
                # ggml's rotary embedding pairs adjacent dimensions; the checkpoint's pairs the two halves.
                bits = bits.reshape(head_counts[ggml_name], 2, -1, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
            yield f"blk.{layer_index}.{ggml_name}", bits
        gate, up = np.split(read_tensor(f"layers.{layer_index}.shared_mlp.input_linear"), 2)
        yield f"blk.{layer_index}.ffn_gate", gate
        yield f"blk.{layer_index}.ffn_up", up


def _convert_to_float32(bits: Any) -> Any:
    """Convert raw BF16 bits, which are the upper half of a float32."""
    return (np.asarray(bits, np.uint32) << 16).view(np.float32)
