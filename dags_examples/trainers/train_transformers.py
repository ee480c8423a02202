"""Fine-tunes a small model from the Hugging Face Hub to tell good reviews from bad ones. It takes Trainer's flags."""

import dataclasses
import itertools

import transformers
from transformers.trainer_utils import get_last_checkpoint

SUBJECTS = ["The film", "This book", "Our hotel", "The soup", "My new phone", "The concert", "That game", "The course"]
OPINIONS = [["dreadful", "dull", "a waste of money", "poor"], ["wonderful", "great fun", "worth the price", "superb"]]


@dataclasses.dataclass
class ModelArguments:
    model: str = "sentence-transformers/all-MiniLM-L6-v2"


def main():
    parser = transformers.HfArgumentParser([ModelArguments, transformers.TrainingArguments])
    options, training = parser.parse_args_into_dataclasses()
    transformers.set_seed(training.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
    reviews = [
        {**tokenizer(f"{subject} was {opinion}."), "label": label}
        for label, opinions in enumerate(OPINIONS)
        for subject, opinion in itertools.product(SUBJECTS, opinions)
    ]
    trainer = transformers.Trainer(model=model, args=training, train_dataset=reviews, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(training.output_dir))
    trainer.save_model()


if __name__ == "__main__":
    main()
