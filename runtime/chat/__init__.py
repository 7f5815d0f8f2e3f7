"""Questions to large or hosted models, with every reply saved. Training doesn't use this."""

from runtime.chat.settings import ChatSettings as ChatSettings
