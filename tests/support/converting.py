"""Runs llama.cpp's converter on checkpoints, each to `model.gguf` in its folder. They get no tokenizer.

It is a program of its own, since the converter brings its own `gguf` package. The arguments are llama.cpp's source
folder, and then the checkpoints' folders.
"""

import runpy
import sys

SOURCE = "INGOT_TEST_LLAMA_CPP"  # That folder. .ci/run sets it.

if __name__ == "__main__":
    source, *folders = sys.argv[1:]
    sys.path[:1] = [source, f"{source}/gguf-py"]
    from conversion import base

    def prepare_metadata(model, *arguments, usual=base.TextModel.prepare_metadata, **options):
        getattr(model, "impl", model).set_vocab = model._set_vocab_none  # It knows no tiny tokenizer.
        usual(model, *arguments, **options)

    base.TextModel.prepare_metadata = prepare_metadata
    for folder in folders:
        sys.argv = ["convert", folder, "--outtype=f32", f"--outfile={folder}/model.gguf"]
        runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
