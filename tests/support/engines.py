"""llama.cpp's server from conda-forge, and SmolLM2 as a GGUF file for it."""

import json
import os

from benchmarks.peers import PEERS, from_conda_forge
from shoal_cluster.repository import hub, locks

CHATTER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def llama_server():
    """Returns the program, alone in a folder that can go on the PATH."""
    PEERS.mkdir(exist_ok=True)
    with locks.exclusive(PEERS):
        program = from_conda_forge("llama.cpp", "llama.cpp=*=cpu*") / "llama-server"
        if not (link := PEERS / "llama-server" / program.name).exists():
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(program)
    return link


def path_with_llama_server():
    return f"{llama_server().parent}:{os.environ['PATH']}"


def smollm_gguf():
    """Returns the file, whose weights have 8 bits."""
    PEERS.mkdir(exist_ok=True)
    with locks.exclusive(PEERS):
        if not (path := PEERS / "smollm2.gguf").exists():
            _write_gguf(hub.fetch(CHATTER), partial := path.with_suffix(".partial"))
            partial.rename(path)
    return path


def _write_gguf(folder, path):
    import gguf
    import safetensors.torch

    config, tokenizer, chat = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary = tokenizer["model"]["vocab"]
    tokens, special = sorted(vocabulary, key=vocabulary.get), {entry["content"] for entry in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size, eight_bits = config["hidden_size"] // config["num_attention_heads"], gguf.GGMLQuantizationType.Q8_0
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        weight, own_name = tensor.float().numpy(), names.get_name(name, try_suffixes=[".weight"])
        if (
            "q_proj" in name or "k_proj" in name
        ):  # llama.cpp rotates neighbouring rows, and the library a head's halves.
            weight = weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        if weight.ndim == 2:
            writer.add_tensor(own_name, gguf.quantize(weight, eight_bits), raw_dtype=eight_bits)
        else:
            writer.add_tensor(own_name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
