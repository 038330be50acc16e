import gguf
import pytest

from spectune.runtime.backends.llama.model.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    """Bytes and one merge, with words split as DeepSeek Coder's are: by std::regex."""
    path = tmp_path_factory.mktemp("vocabulary") / "bytes.gguf"
    spellings = [*gguf.vocab.bytes_to_unicode().values(), "aa", "<|end|>"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("deepseek-coder")
    writer.add_token_list(spellings)
    writer.add_token_types([gguf.TokenType.NORMAL] * 257 + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["a a"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return Tokenizer(path).vocabulary


@pytest.mark.parametrize("unit", ["a", " ", "1", "!", "漢", "a\u0301"])
def test_a_very_long_word_is_tokenized_whole_and_so_is_the_special_token_after_it(vocabulary, unit):
    text = unit * (50 * 4096 - 1)
    *tokens, last = vocabulary.tokenize(text + "<|end|>", add_special=False)
    assert b"".join(map(vocabulary.piece, tokens)).decode() == text
    assert vocabulary.token_text(last) == "<|end|>"
