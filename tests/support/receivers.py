"""Loopback servers that receive notifications over HTTP and SMTP."""

import email
import email.policy

from aiohttp import web

from tests.support.provider import LoopbackServer


class NotificationReceiver(LoopbackServer):
    """A target for Apprise's json:// scheme. It rejects a message that is long or contains the word spam."""

    def __init__(self):
        self.notifications = []
        self.is_down = False
        super().__init__([web.post("/{token}", self._receive_notification)])
        self.target_url = self.url.replace("http", "json") + "/a-token-of-some-length"

    @property
    def titles(self):
        return [notification["title"] for notification in self.notifications]

    async def _receive_notification(self, request):
        if self.is_down or request.content_length > 2000 or "spam" in await request.text():
            raise web.HTTPServiceUnavailable
        self.notifications.append(await request.json())
        return web.Response()


async def handle_smtp_session(reader, writer, received_messages):
    """Implement enough of SMTP to receive one message."""
    recipients = []
    writer.write(b"220 here\r\n")
    while (line := await reader.readline()) and not line.upper().startswith(b"QUIT"):
        if line.upper().startswith(b"RCPT"):
            recipients.append(line.decode().partition(":")[2].strip())
        if line.upper().startswith(b"DATA"):
            writer.write(b"354 go on\r\n")
            data = await reader.readuntil(b"\r\n.\r\n")
            received_messages.append((recipients, email.message_from_bytes(data[:-3], policy=email.policy.default)))
        writer.write(b"250 ok\r\n")
    writer.write(b"221 bye\r\n")
    writer.close()
