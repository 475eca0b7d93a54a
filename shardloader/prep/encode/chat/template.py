"""A tokenizer's own chat template.

transformers loads the tokenizer, since it rebuilds many of them unlike their tokenizer.json. It
also renders the template, in Jinja's sandbox.
"""

from functools import cache, cached_property
from typing import Any

from shardloader.errors import ConfigError, DataError
from shardloader.prep.encode.chat.messages import Messages
from shardloader.prep.encode.tokenizers import local_file, model_settings, reason_of
from shardloader.prep.saved import ChatTemplate
from shardloader.wording import install_hint


def load_chat_tokenizer(name: str) -> tuple[str, ChatTemplate]:
    """The content of a tokenizer.json that gives the ids of transformers, and its template."""
    file = local_file(name)
    if file and file.name != "tokenizer.json":
        raise ConfigError(
            f"messages need the chat template that is saved beside {name}; give a model's folder, "
            "or its name on the Hugging Face Hub"
        )
    loader = _transformers().AutoTokenizer
    try:
        loaded = loader.from_pretrained(file.parent if file else name, trust_remote_code=False)
        content, stops = loaded.backend_tokenizer.to_str(), _stop_tokens(name, loaded)
    except Exception as error:  # the library and the Hub's client raise many unrelated types
        raise ConfigError(
            f"--tokenizer {name} cannot be loaded ({reason_of(error)}); give a chat model's "
            "folder, or its name on the Hugging Face Hub"
        ) from None
    try:
        source, with_tools = loaded.get_chat_template(), loaded.get_chat_template(tools=[{}])
    except ValueError:
        raise ConfigError(
            f"--tokenizer {name} has no chat template; give a chat model's tokenizer, or use "
            "--prompt and --completion on fields of text"
        ) from None
    return content, ChatTemplate(
        source,
        dict(loaded.special_tokens_map),
        escapes_tokens=bool(getattr(loaded, "sanitize_control_tokens", False)),
        stop_tokens=stops,
        tool_source=None if with_tools == source else with_tools,
    )


def _stop_tokens(name: str, tokenizer: Any) -> list[str]:
    """The tokens on which `generate` stops. A model with no generation config uses its config."""
    settings = model_settings(name, "generation_config.json") or model_settings(name, "config.json")
    ids = settings.get("eos_token_id")
    listed = [n for n in (ids if isinstance(ids, list) else [ids]) if isinstance(n, int) and n >= 0]
    return list(filter(None, map(tokenizer.backend_tokenizer.id_to_token, listed)))


class Renderer:
    """Renders chats that share the variables of the template, such as `enable_thinking`."""

    def __init__(self, template: ChatTemplate, variables: dict[str, Any], has_tools: bool) -> None:
        self._source = (has_tools and template.tool_source) or template.source
        self._variables = template.special_tokens | variables
        self._has_own_variables = bool(variables)
        self._tokenizer = _empty_tokenizer()

    def render(self, messages: Messages, tools: Messages | None, prompt: bool = False) -> str:
        """The text of a chat. With `prompt`, it ends with the header of the next answer."""
        try:
            if _is_plain(messages) and not tools and (compiled := self._compiled):
                given = {"tools": None, "documents": None, "add_generation_prompt": prompt}
                return str(compiled.render(self._variables, messages=messages, **given))
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._source,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise DataError(f"the chat template refuses it ({reason_of(error)})") from None
        return text

    @cached_property
    def _compiled(self) -> Any:
        """The template as transformers compiles it, or None if this release does so elsewhere.

        `apply_chat_template` spends more time on copying a chat into a normal form than on
        rendering it, and most chats have that form already.
        """
        from transformers.utils import chat_template_utils

        compile_ = getattr(chat_template_utils, "_compile_jinja_template", None)
        return compile_(self._source) if compile_ and not self._has_own_variables else None

    def attempt(self, messages: Messages, tools: Messages | None, prompt: bool = False) -> str:
        """The text of a chat, or "" if the template refuses it."""
        try:
            return self.render(messages, tools, prompt)
        except DataError:
            return ""


def _is_plain(messages: Messages) -> bool:
    return all(len(message) == 2 and type(message.get("content")) is str for message in messages)


@cache
def _empty_tokenizer() -> Any:
    """Rendering needs no vocabulary, and a large one takes seconds to copy."""
    kind = _transformers().PreTrainedTokenizerFast
    from tokenizers import Tokenizer, models

    return kind(tokenizer_object=Tokenizer(models.BPE()))


def _transformers() -> Any:
    try:
        import jinja2  # noqa: F401 (transformers would miss it only at the first record)
        import transformers
    except ImportError:
        raise ConfigError(f"chats need transformers and Jinja; {install_hint('chat')}") from None
    return transformers
