"""The ways in which models write tool calls."""

from litert_lm.text.tools.gemma import FUNCTION_GEMMA, GEMMA_4
from litert_lm.text.tools.json_calls import LLAMA_3, QWEN, QWEN_XML
from litert_lm.text.tools.python_calls import LFM_2, TOOL_CODE
from litert_lm.text.tools.syntax import ToolSyntax

__all__ = ["FUNCTION_GEMMA", "GEMMA_4", "ToolSyntax", "choose_syntax"]

_BY_TEMPLATE_TEXT = {
    "<|tool_call>": GEMMA_4,
    "<start_function_call>": FUNCTION_GEMMA,
    "```tool_code": TOOL_CODE,
    "<function=": QWEN_XML,
    "<tool_call>": QWEN,
    "<|tool_list_start|>": LFM_2,
    "<|tool_call_start|>": LFM_2,
    "<|start_header_id|>": LLAMA_3,
}
_BY_FAMILY = {"gemma4": GEMMA_4, "function_gemma": FUNCTION_GEMMA, "lfm2": LFM_2}


def choose_syntax(template: str, family: str) -> ToolSyntax:
    """A template shows the syntax best. A model that was trained on none is asked for Qwen's, or Gemma 3n's."""
    shown = (syntax for text, syntax in _BY_TEMPLATE_TEXT.items() if text in template)
    return next(shown, None) or _BY_FAMILY.get(family) or (TOOL_CODE if family.startswith("gemma") else QWEN)
