"""`Chat` and the command. The replies are those that the tiny model was trained to give in PyTorch."""

import json
import signal

import pytest
from click.testing import CliRunner

import mil2onnx
from mil2onnx import Chat, Mil2OnnxError, Mil2OnnxWarning
from mil2onnx.cli import main
from mil2onnx.tasks.chat.pieces import Pieces
from tests.examples import cli
from tests.tasks.chat_examples import MODELS, STATEFUL, calls, chunks_in, shared_cache, with_tokenizer  # noqa: F401

GREETING = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]


def typed(lines, *arguments):
    return CliRunner().invoke(main, ["chat", str(STATEFUL), "--ep", "cpu", *arguments], input=lines)


def test_a_conversation_keeps_its_cache(calls):  # noqa: F811
    with Chat(STATEFUL, "cpu") as chat:
        assert list(chat.stream("Hi")) == list("Hello!")
        assert chat.messages == GREETING
        reply = chat.reply("Again")
    assert (reply.text, reply.finish_reason, reply.reply_tokens) == ("Hello again.", "end", 12)
    assert sum(inputs["inputIds"].size for _, inputs in calls) == reply.prompt_tokens + reply.reply_tokens


def test_limits_and_seeds():
    with Chat(STATEFUL, "cpu", max_tokens=3) as chat:

        def first_reply(prompt, **options):
            chat.messages.clear()
            return chat.reply(prompt, **options)

        assert (first_reply("Hi").text, chat.last_reply.finish_reason) == ("Hel", "max_tokens")
        one, again, other = (first_reply("Hi", temperature=20, seed=seed).text for seed in (1, 1, 2))
        assert one == again != other
        for length in 46, 10**7:
            with pytest.raises(Mil2OnnxError, match="the context is full: the model holds 48 tokens"):
                first_reply("x" * length)
            assert chat.messages == []


def test_without_a_template_the_text_is_continued(tmp_path):
    (with_tokenizer(tmp_path, chat_template=None) / "config.json").write_text('{"eos_token_id": [0, 1]}')
    with pytest.warns(Mil2OnnxWarning, match="no chat template"):
        reply = mil2onnx.chat(STATEFUL, "abc", tokenizer=tmp_path, ep="cpu", max_tokens=1)
    assert reply.prompt_tokens == 3


def test_a_model_that_gives_only_its_best_tokens_cannot_sample():
    with Chat(MODELS / "monolithic.mlpackage", "cpu") as chat:
        assert chat.reply("Tea?").text == "Thé ☕"
        with pytest.raises(Mil2OnnxError, match="temperature=0"):
            chat.reply("Hi", temperature=1)


def test_a_converted_folder_chats(tmp_path):
    cli("convert", chunks_in(tmp_path), "-o", tmp_path / "onnx")
    (tmp_path / "chat.json").write_text(json.dumps([*GREETING, {"role": "user", "content": "Again"}]))
    printed = cli("chat", tmp_path / "onnx", "--messages", tmp_path / "chat.json", "--json", "--ep", "cpu")
    assert json.loads(printed.stdout)["text"] == "Hello again."


def test_each_line_is_a_turn_and_no_reply_drives_the_terminal():
    result = typed("Hi\n\nAgain\n/clear\nBeep\n/clear\nCount\n")
    assert result.stdout.startswith("Hello!\nHello again.\na\\x1b[2J\\r\nb\n" + "0123456789" * 4)
    assert "the context is full, at 48 tokens" in result.stderr


@pytest.mark.parametrize(
    ("name", "status", "texts"), [("SIGINT", 0, ["He", "What?"]), ("SIGTERM", 1, [None])]
)
def test_ctrl_c_stops_the_reply_and_other_signals_the_chat(name, status, texts, monkeypatch):
    add, tokens = Pieces.add, []

    def signalled(self, token):
        tokens.append(token)
        if len(tokens) == 3:
            signal.raise_signal(getattr(signal, name))
        return add(self, token)

    monkeypatch.setattr(Pieces, "add", signalled)
    result = typed("Hi\n/clear\nAgain\n", "--json")
    assert result.exit_code == status
    assert [json.loads(line).get("text") for line in result.stdout.splitlines()] == texts


@pytest.mark.parametrize(
    ("content", "words"),
    [("[", "not valid JSON"), ("{}", "must be a list"), ('[{"role": "user"}]', "message 1 must have")],
)
def test_bad_messages(content, words, tmp_path):
    (tmp_path / "chat.json").write_text(content)
    assert words in cli("chat", STATEFUL, "--messages", tmp_path / "chat.json", status=1).stderr


@pytest.mark.parametrize("option", ["--temperature=-1", "--temperature=nan", "--top-p=2", "--max-tokens=0"])
def test_bad_options(option):
    cli("chat", STATEFUL, "Hi", option, status=2)
