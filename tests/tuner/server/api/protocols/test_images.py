"""Images on each route of a real daemon, and what it makes of bad ones."""

import functools
import random
import struct
import threading
import zlib
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import ExifTags, Image

from spectune.runtime.backends.llama.vision.picture import Picture
from spectune.runtime.errors import RequestError
from support import peer, vision
from support.daemon import Daemon, spectune
from support.vision import address_of, base64_of, picture, saved, showing

CAT = picture(0)
CELLS = 48
NO_HALF_CHARACTERS = {3 + byte: -100 for byte in range(128, 256)}
"""llama-server gives no log probability for such a token."""
SHORT = {"max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


@pytest.fixture(scope="module")
def pair(folder):
    model, projector = vision.write_pair(folder)
    return "-m", model, "-mm", projector, "-t", 1


@pytest.fixture(scope="module")
def daemon(folder, pair):
    daemon = Daemon(folder, *pair)
    yield daemon
    daemon.kill()


@pytest.fixture
def site(tmp_path):
    """A web server that has cat.png, and sends /away to itself under another name."""
    (tmp_path / "cat.png").write_bytes(saved(CAT))

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            if self.path != "/away":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", f"http://localhost:{server.server_port}/cat.png")
            return self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path))
    server.paths = []
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


def said(daemon, *messages):
    return daemon.chat(list(messages), **SHORT)["choices"][0]["message"]["content"]


def refusal(daemon, image):
    response = daemon.http.post(
        "/v1/chat/completions", json={"messages": [showing(image)], **SHORT}
    )
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def anthropic_image(image):
    source = {"type": "base64", "media_type": "image/png", "data": base64_of(image)}
    return {"type": "image", "source": source}


def png_of_size(width, height):
    """A header that promises so many pixels."""
    data = saved(Image.new("L", (1, 1)))
    header = data[12:16] + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_answers_and_counts_are_llama_servers(tmp_path, serve, llama_server, family):
    model, projector = vision.write_pair(tmp_path, family)
    flags = ["-m", model, "--mmproj", projector, "-t", 1, "-ub", 128, "-ngl", 0, "-fa", "off"]
    ours = serve(*flags, "--kernels", "stock")
    reply = {"role": "assistant", "content": "w7"}
    chats = [
        [showing(CAT)],
        [showing(picture(1, 160, 112), CAT)],
        [showing(CAT), reply, showing(picture(2, 40, 96))],
    ]
    with peer.running(llama_server, tmp_path / "peer.log", *flags) as theirs:
        for messages in chats:
            body = {"messages": messages, "temperature": 0, "logprobs": True, **SHORT}
            body["logit_bias"] = NO_HALF_CHARACTERS
            answers = [
                http.post("/v1/chat/completions", json=body).json() for http in (ours.http, theirs)
            ]
            got, wanted = (answer["choices"][0]["logprobs"]["content"][0] for answer in answers)
            assert got["id"] == wanted["id"]
            assert got["logprob"] == pytest.approx(wanted["logprob"], abs=0.002)
            assert answers[0]["usage"]["prompt_tokens"] == answers[1]["usage"]["prompt_tokens"]


def test_each_route_reads_the_same_picture(daemon):
    wanted = said(daemon, showing(CAT))
    assert wanted != said(daemon, showing(Image.new("RGB", CAT.size, "red")))
    content = [anthropic_image(CAT), {"type": "text", "text": "w1 w2 w3"}]
    message = daemon.post("/v1/messages", messages=[{"role": "user", "content": content}], **SHORT)
    content = [
        {"type": "input_image", "image_url": address_of(CAT)},
        {"type": "input_text", "text": "w1 w2 w3"},
    ]
    response = daemon.post("/v1/responses", input=[{"role": "user", "content": content}], **SHORT)
    prompt = daemon.post("/apply-template", messages=[showing(CAT)])["prompt"]
    raw = {"prompt_string": prompt, "multimodal_data": [base64_of(CAT)]}
    assert message["content"][0]["text"] == wanted
    assert response["output"][0]["content"][0]["text"] == wanted
    assert daemon.post("/completion", prompt=raw, **SHORT)["content"] == wanted


def test_a_tools_screenshot_is_read_on_each_route(daemon):
    def bodies(image):
        call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
        use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [anthropic_image(image)]}
        output = [{"type": "input_image", "image_url": address_of(image)}]
        asking = {"role": "user", "content": "w1"}
        tool = showing(image) | {"role": "tool", "tool_call_id": "1"}
        yield (
            "/v1/chat/completions",
            {"messages": [asking, {"role": "assistant", "tool_calls": [call]}, tool]},
        )
        yield (
            "/v1/messages",
            {
                "messages": [
                    asking,
                    {"role": "assistant", "content": [use]},
                    {"role": "user", "content": [result]},
                ]
            },
        )
        yield (
            "/v1/responses",
            {
                "input": [
                    asking,
                    {"type": "function_call", "call_id": "1", "name": "look"},
                    {"type": "function_call_output", "call_id": "1", "output": output},
                ]
            },
        )

    before = daemon.metric("image_tiles_encoded_total")
    for number in range(3):
        route, body = list(bodies(picture(10 + number)))[number]
        daemon.post(route, **body, **SHORT)
        assert daemon.metric("image_tiles_encoded_total") == before + number + 1


def test_a_second_turn_encodes_nothing(daemon):
    first = showing(picture(20))
    reply = {"role": "assistant", "content": said(daemon, first)}
    encoded = daemon.metric("image_tiles_encoded_total")
    second = daemon.chat([first, reply, {"role": "user", "content": "w4"}], **SHORT)
    assert second["timings"]["cache_n"] > CELLS
    assert daemon.metric("image_tiles_encoded_total") == encoded


def test_a_picture_is_counted_and_the_model_says_that_it_sees(daemon):
    def count(message):
        return daemon.post("/v1/chat/completions/input_tokens", messages=[message])["input_tokens"]

    assert count(showing(picture(0, 128, 48))) == count(showing(CAT)) + CELLS
    assert daemon.http.get("/props").json()["modalities"]["vision"]
    assert "multimodal" in daemon.http.get("/v1/models").json()["models"][0]["capabilities"]


def test_penalties_and_dry_pass_over_a_pictures_cells(daemon):
    for fields in {"repeat_penalty": 1.3, "repeat_last_n": -1}, {"dry_multiplier": 0.8}:
        assert daemon.chat([showing(CAT)], **SHORT, **fields)["usage"]["completion_tokens"] == 8


def test_the_marker_in_a_users_text_stays_text(daemon):
    before = daemon.metric("image_tiles_encoded_total")
    said(daemon, showing(picture(21), text="<__media__> w1"))
    assert daemon.metric("image_tiles_encoded_total") == before + 1


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (saved(CAT)[:-2000], "damaged"),
        (saved(CAT, "JPEG")[:-500], "damaged"),
        (saved(CAT, "TIFF"), "none of the formats"),
        (b"", "none of the formats"),
        ("data:image/png;base64,A", "not valid base64"),
        (png_of_size(6000, 6000), "pixels"),
        (png_of_size(60000, 60000), "pixels"),
        (saved(Image.new("L", (3000, 2))), "times as long"),
        ("file:///etc/hostname", "--media-path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_a_400_and_the_daemon_goes_on(daemon, image, words):
    assert words in refusal(daemon, image)
    assert said(daemon, showing(CAT))


@pytest.mark.parametrize("size", [(1, 1), (1, 200), (200, 1), (3, 7)])
def test_a_sliver_of_a_picture_is_answered(daemon, size):
    assert said(daemon, showing(picture(0, *size)))


def test_many_pictures_overflow_as_text_does(daemon):
    body = {"messages": [showing(*[CAT] * 500)]}
    error = daemon.http.post("/v1/chat/completions", json=body).json()["error"]
    assert error["type"] == "exceed_context_size_error"


def test_by_default_no_address_is_fetched(daemon, site):
    assert "--media-hosts" in refusal(daemon, f"{site.url}/cat.png")
    assert site.paths == []


def test_flags_allow_one_host_and_one_folder(daemon, serve, pair, site, tmp_path):
    media = tmp_path / "media"
    media.mkdir()
    (media / "mine.png").write_bytes(saved(CAT))
    (media / "link.png").symlink_to(tmp_path / "cat.png")
    allowed = serve(*pair, "--media-hosts", "127.0.0.1", "--media-path", media)
    wanted = said(daemon, showing(CAT))
    assert said(allowed, showing(f"{site.url}/cat.png")) == wanted
    assert said(allowed, showing("file://mine.png")) == wanted
    assert "404" in refusal(allowed, f"{site.url}/dog.png")
    assert "'localhost'" in refusal(allowed, f"{site.url}/away")
    assert site.paths[-1] == "/away"
    for name in "../cat.png", tmp_path / "cat.png", "link.png", "", "\0":
        assert "no readable file" in refusal(allowed, f"file://{name}")


def test_a_file_that_is_no_projector_stops_the_start(pair, tmp_path):
    model = pair[1]
    ended = spectune("-m", model, "-mm", model, "--port", 0, "--state-dir", tmp_path)
    assert ended.returncode == 78
    assert "is not a projector for" in ended.stderr


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo = Picture(saved(CAT, kind, exif=exif))
    assert (photo.width, photo.height, len(photo.pixels())) == (48, 64, 3 * 48 * 64)


def test_pixels_are_what_a_viewer_shows():
    def pixel(mode, colour, kind="PNG"):
        return tuple(Picture(saved(Image.new(mode, (1, 1), colour), kind)).pixels())

    assert pixel("RGBA", (0, 0, 0, 0)) == (255, 255, 255)
    assert pixel("I;16", 128 * 257) == (128, 128, 128)
    assert pixel("RGB", (9, 8, 7), "GIF") == pixel("RGB", (9, 8, 7), "BMP") == (9, 8, 7)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_mangled_file_is_refused_at_once_or_gives_all_of_its_pixels(kind):
    rng = random.Random(0)
    for _ in range(200):
        data = bytearray(saved(picture(0, 24, 16), kind))
        data[rng.randrange(len(data) // 2)] = rng.randrange(256)
        try:
            taken = Picture(bytes(data))
        except RequestError:
            continue
        assert len(taken.pixels()) == 3 * taken.width * taken.height
