"""A tokenizer's own chat template.

transformers loads the tokenizer, since it rebuilds many of them unlike their tokenizer.json. It
also renders the template, in Jinja's sandbox.
"""

from typing import Any

from shardloader.errors import ConfigError, DataError
from shardloader.prep.encode.tokenizers import local_file, reason_of
from shardloader.prep.saved import ChatTemplate
from shardloader.wording import install_hint

Messages = list[dict[str, Any]]


def load_chat_tokenizer(name: str) -> tuple[str, ChatTemplate]:
    """The content of a tokenizer.json that gives the ids of transformers, and its template."""
    file = local_file(name)
    if file and file.name != "tokenizer.json":
        raise ConfigError(
            f"--chat needs the chat template that is saved beside {name}; give a model's folder, "
            "or its name on the Hugging Face Hub"
        )
    loader = _transformers().AutoTokenizer
    try:
        loaded = loader.from_pretrained(file.parent if file else name, trust_remote_code=False)
        content = loaded.backend_tokenizer.to_str()
    except Exception as error:  # the library and the Hub's client raise many unrelated types
        raise ConfigError(
            f"--tokenizer {name} cannot be loaded ({reason_of(error)}); give a chat model's "
            "folder, or its name on the Hugging Face Hub"
        ) from None
    try:
        source = loaded.get_chat_template()
    except ValueError:
        raise ConfigError(
            f"--tokenizer {name} has no chat template; give a chat model's tokenizer, or use "
            "--prompt and --completion"
        ) from None
    escapes = bool(getattr(loaded, "sanitize_control_tokens", False))
    return content, ChatTemplate(source, dict(loaded.special_tokens_map), escapes)


class Renderer:
    def __init__(self, template: ChatTemplate) -> None:
        kind = _transformers().PreTrainedTokenizerFast
        from tokenizers import Tokenizer, models

        self._template = template
        # Rendering needs no vocabulary, and a large one takes seconds to copy.
        self._tokenizer = kind(tokenizer_object=Tokenizer(models.BPE()))

    def render(self, chats: list[Messages], prompt: bool = False) -> list[str]:
        """The text of each chat. With `prompt`, it ends with the header of the next answer."""
        try:
            texts: list[str] = self._tokenizer.apply_chat_template(
                chats,
                chat_template=self._template.source,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._template.special_tokens,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise DataError(f"the chat template refuses it ({reason_of(error)})") from None
        return texts


def _transformers() -> Any:
    try:
        import jinja2  # noqa: F401 (transformers would miss it only at the first record)
        import transformers
    except ImportError:
        raise ConfigError(f"--chat needs transformers and Jinja; {install_hint('chat')}") from None
    return transformers
