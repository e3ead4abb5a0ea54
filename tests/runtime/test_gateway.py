"""Access control of the gateway through which the runtime sends its model requests."""

import aiohttp
import psutil


async def test_gateway_listens_on_loopback_and_rejects_missing_or_invalid_token(chat, provider):
    chat.tools.add("view_file")
    await chat.ask("Hi")
    (gateway_address,) = [
        connection.laddr
        for connection in psutil.Process().net_connections()
        if connection.status == psutil.CONN_LISTEN and f":{connection.laddr.port}" not in provider.url
    ]
    assert gateway_address.ip == "127.0.0.1"
    url = f"http://127.0.0.1:{gateway_address.port}/v1beta/models/m:streamGenerateContent"
    async with aiohttp.ClientSession() as http_session:
        for headers in ({}, {"x-goog-api-key": "é"}):
            async with http_session.post(url, json={}, headers=headers) as response:
                assert response.status == 401
    assert len(provider.requests) == 1
