"""Train a small Mixtral with transformers for some minutes, so that there are experts which have learnt something.

The folder gets the checkpoint, `seen.txt`, and the text's last tenth as `unseen.txt`.
"""

import argparse
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from aot.progress import counter
from runtime.system.errors import report_errors
from runtime.system.files import read_text

_SHAPE = dict(num_hidden_layers=4, hidden_size=128, intermediate_size=256, num_attention_heads=4, num_key_value_heads=2)
_BALANCING = 0.02  # Mixtral-8x7B's weight for the loss that spreads tokens over the experts.
_VOCABULARY, _LENGTH, _PASSAGES, _RATE = 512, 256, 8, 3e-3


def train(text: str, folder: Path, steps: int, seed: int) -> None:
    seen, unseen = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]
    tokenizer = _tokenizer(seen)
    tokens = torch.tensor(tokenizer.encode(seen).ids)
    torch.manual_seed(seed)
    settings = dict(vocab_size=_VOCABULARY, max_position_embeddings=_LENGTH, router_aux_loss_coef=_BALANCING)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("mixtral", **_SHAPE, **settings))
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, steps, pct_start=0.05, cycle_momentum=False)
    with counter("Training", steps) as progress:
        for starts in torch.randint(len(tokens) - _LENGTH, (steps, _PASSAGES, 1)):
            batch = tokens[starts + torch.arange(_LENGTH)]
            optimizer.zero_grad()
            (loss := model(batch, labels=batch, output_router_logits=True).loss).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            progress.set_postfix(loss=loss.item(), refresh=False)
            progress.update()
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    for name, part in [("seen", seen), ("unseen", unseen)]:
        (folder / f"{name}.txt").write_text(part, encoding="utf-8")


def _tokenizer(text: str) -> Tokenizer:
    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=_VOCABULARY, special_tokens=special, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(text.splitlines(keepends=True), trainer)
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.small_mixtral", description=__doc__)
    parser.add_argument("text", type=Path, help="about a million characters")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1200, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    options = parser.parse_args()
    with report_errors():
        train(read_text(options.text), options.folder, options.steps, options.seed)


if __name__ == "__main__":
    main()
