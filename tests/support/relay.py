"""`relay.py PATH PORT` joins a Unix socket to a port on loopback, until its input closes."""

import asyncio
import sys
from contextlib import closing, suppress


async def copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()


async def main(path, port):
    async def join(near_reader, near_writer):
        with closing(near_writer), suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(near_reader, far_writer), copy(far_reader, near_writer))

    await asyncio.start_unix_server(join, path)
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
