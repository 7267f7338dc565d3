"""Chat: many turns, thinking, and the tool loop."""

from litert_lm.conversation.conversation import Conversation
from litert_lm.conversation.stream import ReplyStream
from litert_lm.conversation.tools import Tool, ToolEventHandler, tool_from_function

__all__ = ["Conversation", "ReplyStream", "Tool", "ToolEventHandler", "tool_from_function"]
