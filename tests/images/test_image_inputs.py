"""The forms of `image_data`, the files that people have, and what is refused."""

import asyncio
import base64
import io
import shutil
import struct
import zlib
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image

from graftwork.api import ConfigurationError, OverloadedError, RequestError
from graftwork.scheduler import images as image_ids
from graftwork.testing import MediaContract
from graftwork.transport.messages import Frame, ImageSpec, RequestSpec, Submit
from graftwork.transport.sockets import frontend_link, loop_link, private_directory
from graftwork_models_vision.options import ImageOptions
from graftwork_models_vision.reading import ImageReader
from tests.support.engines import GREEDY, assert_at_rest, small_engine
from tests.support.vision import FAMILIES, IMAGE_ID, data_url, picture, saved

CAT, DOG = picture(0), picture(1)


@pytest.mark.parametrize("family", FAMILIES)
class TestProcessors(MediaContract):
    @pytest.fixture
    def checkpoint(self, vision_model, family):
        self.provider = family
        return vision_model(family)

    @pytest.fixture
    def images(self):
        return [saved(CAT), saved(DOG), saved(picture(2, 20, 70), "JPEG")]


@pytest.fixture(scope="module")
def shared_engine(vision_model):
    limits = {"limit_mm_data_per_request": {"image": 8}, "media_url_max_file_size_mb": 1}
    with small_engine(vision_model("qwen2_5_vl"), allow_auto_truncate=True, **limits) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    assert_at_rest(shared_engine)


def answer(engine, image_data, prompt="See <image>!", **keywords):
    result = engine.generate(prompt, GREEDY, image_data=image_data, **keywords)
    return [r["output_ids"] for r in result] if isinstance(result, list) else result["output_ids"]


def test_every_form_of_one_image_gives_the_same(engine, tmp_path):
    content, file = saved(CAT), tmp_path / "my cat é.png"
    file.write_bytes(content)
    text = base64.b64encode(content).decode()
    forms = [content, bytearray(content), text, data_url(CAT), file, str(file), file.as_uri()]
    forms += [base64.encodebytes(content).decode(), base64.urlsafe_b64encode(content).decode()]
    forms += [text.rstrip("="), [CAT], [[CAT]], {"url": text}, SimpleNamespace(url=text)]
    expected = answer(engine, CAT)
    assert expected != answer(engine, DOG)
    assert [answer(engine, form) for form in forms] == [expected] * len(forms)


def test_a_batch_takes_one_image_for_all_or_some_for_each(engine):
    one, two = "See <image>!", "<image> <image>"
    cat, dog, both = answer(engine, CAT), answer(engine, DOG), answer(engine, [CAT, DOG], two)
    assert answer(engine, CAT, [one, one]) == [cat, cat]
    assert answer(engine, [CAT, DOG], [one, one]) == [cat, dog]
    plain = answer(engine, None, "Hi")
    assert answer(engine, [[CAT, DOG], None, [DOG]], [two, "Hi", one]) == [both, plain, dog]
    samples = engine.generate(one, GREEDY | {"n": 2}, image_data=CAT)
    assert [sample["output_ids"] for sample in samples] == [cat, cat]


def test_calls_hold_a_limited_amount_of_pixels(vision_model):
    photo = picture(0, 64, 64)
    most = 2**20 // (64 * 64 * 3)
    with small_engine(vision_model("qwen2_5_vl"), max_image_memory_mb=1) as engine:

        def submit(count, images):
            return engine.generate(["<image>"] * count, GREEDY, image_data=images, stream=True)

        engine.pause_generation()
        with pytest.raises(RequestError, match=f"Item {most}.*Split the batch"):
            submit(most + 1, [photo] * (most + 1))
        many, sharing_one = submit(most - 1, [photo] * (most - 1)), submit(3, photo)
        with pytest.raises(OverloadedError, match="max_image_memory_mb=1"):
            submit(1, photo)
        text = engine.generate("No image", GREEDY, stream=True)
        many.close()
        later = submit(1, photo)
        engine.continue_generation()
        assert all(list(stream) for stream in (sharing_one, text, later))
        assert_at_rest(engine)


def test_ids_may_have_placeholders_or_the_images_own_tokens(engine):
    short = engine.tokenizer.encode(["<image> <image>"])[0]
    long = asyncio.run(engine.async_expand_images(short, [CAT, DOG]))
    assert long.count(IMAGE_ID) == 2 * 20
    expected = answer(engine, [CAT, DOG], "<image> <image>")
    for ids in (short, long):
        assert answer(engine, [CAT, DOG], None, input_ids=ids) == expected


def claiming(width, height):
    """A small PNG whose header claims another size."""
    content = saved(CAT)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


REFUSALS = {
    "placeholder <image> .id 259. 0 time.s., but 1 image": ("No place", CAT),
    "1 time.s., but 0 image.*remove it from any text": ("What is the <image> tag?", None),
    "2 time.s., but 1 image": ("<image> and <image>", CAT),
    "image_data has 3 items for 2 prompts": (["<image>"] * 2, [CAT] * 3),
    "Item 1 of the batch: Image 1 is damaged": (["<image>"] * 2, [CAT, saved(CAT)[:150]]),
    "Image 2 is in none of the formats PNG": ("<image> <image>", [CAT, b"<svg/>"]),
    "Image 1 is in none of the formats": ("<image>", saved(CAT, "EPS")),
    "9000 x 9000 pixels.*max_image_pixels": ("<image>", claiming(9000, 9000)),
    "too many pixels": ("<image>", claiming(60000, 60000)),
    "over 1 MiB": ("<image>", saved(CAT) + bytes(2**20)),
    "no side over 200 times": ("<image>", picture(0, 500, 2)),
    "9 images, and the limit is 8": ("<image> " * 9, [CAT] * 9),
    "a request can hold 511": ("." * 500 + "<image>", CAT),
    "base64 is damaged": ("<image>", "data:image/png;base64,@@"),
    "path of a file that can be read": ("<image>", "no-such-cat.png"),
    "must be a PIL image": ("<image>", np.zeros((8, 8, 3))),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_their_cause(engine, message):
    prompt, images = REFUSALS[message]
    with pytest.raises(RequestError, match=message):
        answer(engine, images, prompt)


def test_a_bad_image_fails_only_its_own_request(engine):
    async def both():
        calls = (engine.async_generate("See <image>!", GREEDY, image_data=i) for i in (CAT, b"no"))
        return await asyncio.gather(*calls, return_exceptions=True)

    good, bad = asyncio.run(both())
    assert good["output_ids"] == answer(engine, CAT)
    assert isinstance(bad, RequestError)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def translucent():
    image = CAT.copy()
    image.putalpha(DOG.convert("L"))
    return image


FILES = {
    **{f"exif {n}": saved(CAT, "JPEG", exif=turned(n)) for n in range(2, 9)},
    "turned webp": saved(CAT, "WEBP", exif=turned(6)),
    "progressive": saved(CAT, "JPEG", progressive=True),
    "from a phone": saved(CAT, "MPO", save_all=True, append_images=[DOG]),
    "cmyk": saved(CAT.convert("CMYK"), "JPEG"),
    "grey": saved(CAT.convert("L")),
    "grey in 16 bits": saved(CAT.convert("L").convert("I;16")),
    "one bit": saved(CAT.convert("1"), "TIFF"),
    "palette": saved(CAT.quantize(16)),
    "palette with a hole": saved(CAT.quantize(16), transparency=3),
    "transparent": saved(translucent()),
    "transparent grey": saved(translucent().convert("LA")),
    "animated": saved(CAT, "GIF", save_all=True, append_images=[DOG]),
    "bitmap": saved(CAT, "BMP"),
}


@pytest.mark.parametrize("name", FILES)
def test_files_are_read_as_transformers_reads_them(name):
    content = FILES[name]
    expected = np.asarray(load_image(base64.b64encode(content).decode()))
    forms = [content, Image.open(io.BytesIO(content))]
    for found in ImageReader(ImageOptions()).read(forms, False, np.asarray):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "options", [{"limit_mm_data_per_request": "4"}, {"allowed_local_media_paths": ("",)}]
)
def test_bad_limits_are_refused(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        ImageReader(ImageOptions(**options))


def test_directories_confine_the_files_that_are_allowed(tmp_path):
    (gallery := tmp_path / "gallery").mkdir()
    CAT.save(outside := tmp_path / "cat.png")

    def read(*directories):
        options = ImageOptions(allow_local_media_files=True, allowed_local_media_paths=directories)
        return [*ImageReader(options).read([str(outside)], True, lambda image: image.size)]

    assert read() == [CAT.size]
    with pytest.raises(RequestError, match="allowed_local_media_paths"):
        read(str(gallery))


def test_no_id_stands_for_two_images_in_one_cache(monkeypatch):
    monkeypatch.setattr(image_ids, "_REMEMBERED", 2)
    monkeypatch.setattr(image_ids, "_LOWEST", -4)
    clears = []
    ids = image_ids.ImageIds(lambda: clears.append(True))
    a, b, c = (bytes(31) + bytes([last]) for last in range(3))
    assert [ids.of(digest) for digest in (a, b, a, c, a, b)] == [-1, -2, -1, -3, -1, -4]
    assert not clears
    assert (ids.of(c), ids.of(b), clears) == (-1, -2, [True])


def test_the_samples_of_a_prompt_send_their_pixels_once():
    pixels, directory = np.random.default_rng(0).bytes(2**20), private_directory()
    frame = Frame(memoryview(pixels))
    image = ImageSpec(start=0, positions=b"", digest=b"", shape=(2**20,), pixels=frame)
    spec = RequestSpec(id="a", token_ids=b"", max_new_tokens=1, images=(image,))
    with closing(frontend_link(directory, 0)) as front, closing(loop_link(directory, 0)) as loop:
        front.send(Submit([spec, spec]))
        [message] = loop.receive(10)
    shutil.rmtree(directory)
    first, second = (request.images[0].pixels for request in message.requests)
    assert first is second
    assert first.data == pixels
