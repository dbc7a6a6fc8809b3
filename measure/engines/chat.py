"""Renders a chat with the code that /v1/chat/completions runs. vLLM is imported only on use."""

import asyncio
import copy
from typing import Any

from kvfill.core.vllm.requirement import require
from kvfill.errors import KVFillError
from kvfill.measure.engines.compat import online_renderer
from kvfill.measure.engines.features import CHATS
from kvfill.measure.engines.flags import EngineFlags

# The server's flags that change a chat's tokens, beside the template and its arguments.
TEMPLATE_OPTIONS = ("chat_template_content_format", "reasoning_effort_map")
TOOLS_OPTION = "exclude_tools_when_tool_choice_none"


class ChatRenderer:
    def __init__(self, flags: EngineFlags) -> None:
        require(CHATS)
        from vllm.config import VllmConfig
        from vllm.renderers import renderer_from_config

        flags.tokenizer  # noqa: B018 - says so if there is none
        self._model_config = copy.deepcopy(flags.model_config)
        self._model_config.quantization = None  # Its check needs a device, and no weight is read.
        self._renderer = renderer_from_config(VllmConfig(model_config=self._model_config))
        defaults = dict(flags.chat_options)
        given = {name: value for name, value in vars(flags.chat).items() if value}
        template = {
            "chat_template": defaults.pop("chat_template", None),
            "default_chat_template_kwargs": defaults,
            "chat_template_content_format": "auto",
            **{name: given[name] for name in TEMPLATE_OPTIONS if name in given},
        }
        self._online, self._template_arguments = online_renderer(
            self._renderer,
            self._model_config,
            template,
            request_logger=None,
            enable_auto_tools=True,
            exclude_tools_when_tool_choice_none=TOOLS_OPTION in given,
        )
        self._runner = asyncio.Runner()

    def render(self, chat: dict[str, Any], most: int) -> list[int]:
        """Its first `most` tokens."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        self._model_config.max_model_len = most  # vLLM will cut to no more than this.
        request = ChatCompletionRequest(
            **copy.deepcopy(chat), truncate_prompt_tokens=most, truncation_side="right"
        )
        online = self._online
        if request.tool_choice in (None, "none", "auto") or online.use_harmony:
            rendering = online.render_chat(request)
        else:  # That would ask for a parser of the answer, before it made this call.
            rendering = online.preprocess_chat(
                request,
                request.messages,
                *self._template_arguments,
                tool_dicts=[tool.model_dump() for tool in request.tools],
            )
        rendered = self._runner.run(rendering)
        if not isinstance(rendered, tuple):
            raise KVFillError(rendered.error.message)
        _, (engine_input,) = rendered
        return list(engine_input["prompt_token_ids"])

    def close(self) -> None:
        self._runner.close()
        self._renderer.shutdown()
