"""Makes a model repository of all-MiniLM-L6-v2, a sentence encoder (90 MB, from the Hugging Face hub).

python examples/fetch_minilm.py models
"""

import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

# The inputs and outputs are read from the ONNX file.
CONFIG = """\
max_batch_size: 32
instance_group { count: 1 }
dynamic_batching { priority_levels: 2 default_priority_level: 2 }
"""


def main(repository: Path) -> None:
    model = repository / "minilm"
    (model / "1").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), model / "1/model.onnx")
    (model / "config.pbtxt").write_text(CONFIG)
    print(f"Now run: shoal serve --model-repository {repository}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "models"))
