"""Writes SmolLM2's Hugging Face folder as a float32 GGUF file for llama.cpp. It needs `gguf` and PyTorch.

python chat_gguf.py FOLDER FILE
"""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file

folder, path = map(Path, sys.argv[1:])
config, tokenizer = (json.loads((folder / name).read_text("utf-8")) for name in ("config.json", "tokenizer.json"))
writer = gguf.GGUFWriter(path, "llama")
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_head_count_kv(config["num_key_value_heads"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(sorted(vocabulary := tokenizer["model"]["vocab"], key=vocabulary.get))
writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in tokenizer["model"]["merges"]])
writer.add_add_bos_token(False)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
width = config["hidden_size"] // config["num_attention_heads"]
for name, tensor in load_file(folder / "model.safetensors").items():
    array = tensor.float().numpy()
    if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring channels, and not halves
        array = array.reshape(-1, 2, width // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
    writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), array)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
