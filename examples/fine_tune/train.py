"""Fine-tunes a language model on a folder of text with Hugging Face's Trainer. It knows nothing of rayfleet.

Usage: python train.py --corpus FOLDER --output_dir FOLDER [any flag of TrainingArguments]
"""

from dataclasses import dataclass
from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint


@dataclass
class Job:
    corpus: str
    model: str = "distilbert/distilgpt2"
    model_dir: str = "model"
    block_size: int = 64


def read_blocks(job: Job, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, list[int]]]:
    """Cut the text of every file in the corpus into examples of equal length."""
    files = sorted(path for path in Path(job.corpus).rglob("*") if path.is_file())
    tokens = [token for file in files for token in tokenizer.encode(file.read_text(), verbose=False)]
    starts = range(0, len(tokens) - job.block_size, job.block_size)
    blocks = (tokens[start : start + job.block_size] for start in starts)
    return [{"input_ids": block, "labels": block} for block in blocks]


def main() -> None:
    job, arguments = HfArgumentParser([Job, TrainingArguments]).parse_args_into_dataclasses()
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(job.model),
        args=arguments,
        train_dataset=read_blocks(job, tokenizer),
        processing_class=tokenizer,
    )
    Path(arguments.output_dir).mkdir(exist_ok=True)
    checkpoint = get_last_checkpoint(arguments.output_dir)
    print(f"starting from {checkpoint or job.model}")
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model(job.model_dir)
    print(f"finished at step {trainer.state.global_step}")


if __name__ == "__main__":
    main()
