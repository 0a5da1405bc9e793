import contextlib
import gzip
import json
import shutil
import socket
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferry.migration.launch_scripts import script, shell
from ferry_core.errors import UserError

TYPICAL = """\
#!/bin/bash
# Don't forget: python train_multi.py --batch_size 99
set -ex
targets="grpc://10.49.0.2:8470"
targets="${targets},grpc://10.49.0.3:8470"  # the second one's
export RATE=0.000055 name='poésie 1'
while true; do
  PYTHONPATH=src nohup python3 -u ./train_multi.py --targets "$targets" \\
    --dataset=./data.txt.npz --run_name "$name" --learning_rate $RATE \\
    --only_train_transformer_layers --batch_size 28 2>&1 | tee -a "log-$(date +%s).txt"
  sleep 5
done
"""
TYPICAL_FLAGS = {
    "targets": "grpc://10.49.0.2:8470,grpc://10.49.0.3:8470",
    "dataset": "./data.txt.npz",
    "run_name": "poésie 1",
    "learning_rate": "0.000055",
    "only_train_transformer_layers": "true",
    "batch_size": "28",
}


@pytest.fixture
def launch(workdir):
    def read(content, kind="gpt2", run="run1", suffix=".sh"):
        path = workdir / f"old é{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return script.read(path, kind, run)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        TYPICAL.encode(),
        TYPICAL.encode("utf-8-sig"),
        TYPICAL.replace("\n", "\r\n").encode("utf-16"),
        TYPICAL.replace("\n", "\r").encode(),
        TYPICAL.replace("  ", "\t").rstrip().encode(),
        gzip.compress(TYPICAL.encode()),
    ],
    ids=["plain", "bom", "utf16-crlf", "cr", "tabs", "gzip"],
)
def test_a_script_reads_the_same_however_it_was_saved(launch, saved):
    found = launch(saved)
    assert (found.flags, found.line, found.doubts) == (TYPICAL_FLAGS, 8, ())


def test_nothing_is_run_and_no_address_is_contacted(launch, workdir, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setenv("SECRET", "hunter2")
    found = launch(TYPICAL + "touch a; x=`touch b`\n", run="poésie 1")
    assert found.flags == TYPICAL_FLAGS
    assert launch('python train.py --dataset "$(touch c)" --seed=$SECRET').flags == {
        "dataset": None,
        "seed": None,
    }
    assert [path.name for path in workdir.iterdir()] == ["old é.sh"]


@pytest.mark.parametrize(
    ("before", "value"),
    [
        ("n=3", "3"),
        ("n=2\nn=3", "3"),
        ("n=${1:-3}", "3"),
        (": ${n:=3}", "3"),
        ("n=3; n=4 ls", "3"),
        ("n=3\ncat <<'END'\nn=4 isn't code\nEND", "3"),
        ("n=3; if x; then n=3; fi", "3"),
        ("n=3; x || exit 1", "3"),
        ("", None),
        ("n=$((1 + 2))", None),
        ("n=3; ((n++))", None),
        ("n=3; read -r n", None),
        ("n=3; n=${n%3}", None),
        ("n=3; [ -f big ] &&\n n=4", None),
        ("n=3; if x; then for i in 1; do n=4; done; fi", None),
        ("if x; then n=3; else n=4; fi", None),
        ("case $1 in a) n=3;; *) n=4;; esac", None),
        ("n=3; big() { n=4; }", None),
        ("for n in 3 4; do :; done", None),
    ],
)
def test_a_value_is_what_the_shell_would_give_or_is_not_known(launch, before, value):
    assert launch(f"{before}\npython train_multi.py --n_head $n").flags == {"n_head": value}


@pytest.mark.parametrize(
    "text",
    [
        "--seed 1 --fresh_model",
        "./train_multi.py --seed=1 --fresh",
        "!python train.py --seed 1 --fresh_model",
        "$PYTHON -m train_multi --seed 9 --seed 1 --fresh_model >log 2>&1 &",
        'cmd="python train_multi.py --seed 1"; echo $cmd; git add train.py; $cmd --fresh_model',
        'args=(\n --seed 1  # lucky\n)\nargs+=(--fresh_model)\npython train_multi.py "${args[@]}"',
        "s=1\ngo() {\n  timeout 23h python train_multi.py --seed $s --fresh_model\n}\ngo",
        "python train.py --run_name other --seed 2\npython train.py --seed 1 --fresh_model",
        "exec python3 -m pdb -c continue train_multi.py --seed 1 --fresh_model",
        "pylint train.py --disable=all; pipenv run ./train.py --seed 1 --fresh_model",
        "s=1; screen -dm bash -c \"cd $X && ssh tpu 'python train.py --seed $s --fresh_model'\"",
        "%cd gpt-2\n!PYTHONPATH=src ./train.py --seed 1 \\\n  --fresh_model",
        "%cd gpt-2\npython train.py --seed 1 --fresh_model",
        "from google.colab import drive\ndrive.mount('/x')\ns = 1\n%run train.py --seed {s} --fresh_model",
        "python train.py --seed 1 --fresh_model\nexit 0\npython train.py --seed 2",
    ],
)
def test_the_runs_command_is_found_however_it_is_started(launch, text):
    assert launch(text).flags == {"seed": "1", "fresh_model": "true"}


BATCH_FILE = r"""@echo off
REM python train.py --seed 9 ^
:: it's for my poems
set "Name=my run" & set rate=3e-4
set /a SIZE=1+1
set N=1
if exist big.txt (
  set N=2
)
cd /d %~dp0
"C:\Program Files\Python37\python.exe" train.py --dataset data\a^&b.txt --run_name "%NAME%" ^
  --learning_rate %RATE% --batch_size %SIZE% --n_head %N% --seed %1 > log.txt 2>&1
pause"""


def test_a_windows_batch_file_is_read_as_cmd_would(launch):
    found = launch(BATCH_FILE.replace("\n", "\r\n"), suffix=".CMD")
    known = {"dataset": "data/a&b.txt", "run_name": "my run", "learning_rate": "3e-4"}
    assert (found.flags, found.line) == (known | dict.fromkeys(("batch_size", "n_head", "seed")), 11)


def ipynb(*cells):
    code = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "!python train.py --seed 9"}, *code]})


def test_a_notebooks_variables_and_folder_last_from_cell_to_cell(launch, workdir):
    cells = (
        "%cd gpt-2\n!cd elsewhere\n%env SEED=4",
        "name = 'poems'  #@param\nrate = 1e-4\nsize = int(input())\nheads = 2\nif big:\n    heads = 4",
        "print 'Python 2'",
        "%%time\n!./train.py --dataset {name + '.txt'} --learning_rate $rate --batch_size {size} --n_head $heads "
        "--seed $SEED",
    )
    found = launch(ipynb(*cells), suffix=".ipynb")
    known = {"dataset": "poems.txt", "learning_rate": "0.0001", "seed": "4"}
    assert (found.flags, found.folder) == (known | {"batch_size": None, "n_head": None}, workdir / "gpt-2")
    assert launch(ipynb("%%bash\nn=3\npython train.py --seed $n"), suffix=".ipynb").flags == {"seed": "3"}
    with pytest.raises(UserError, match="is not a whole Jupyter notebook"):
        launch(ipynb(*cells)[:-9], suffix=".ipynb")


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        (
            "gpt_2_simple generate\ngpt_2_simple finetune a.txt --model_dir m --steps -1 --overwrite True",
            ".sh",
        ),
        ("gpt_2_simple --mode finetune --dataset=a.txt --model_name=m/124M", ".sh"),
        (
            "def main():\n    f = 'a'\n    gpt2.finetune(sess, f'{f}.txt', -1, print_every=1, model_dir='m')",
            ".py",
        ),
        ("!pip install gpt-2-simple\ngpt2.finetune(sess=s,\n  dataset='a.txt', model_name='m/124M')", ".txt"),
    ],
)
def test_gpt2_simples_commands_and_calls_are_read(launch, text, suffix):
    found = launch(text, suffix=suffix)
    assert (found.flags, found.doubts) == ({"dataset": "a.txt", "model_name": "m/124M"}, ())


def test_of_swags_commands_the_one_that_trains_is_taken(launch):
    text = "python bert/run_bert.py --predict_test\npython -m bert.run_bert --do_train=True --nodo_lower_case"
    assert launch(text, "swag").flags == {"do_train": "True", "do_lower_case": "false"}


def test_what_was_assumed_or_left_out_is_said(launch):
    found = launch('python train.py --twremat --twremat_memlimit 12G --seed ${SEED:-4} "$@"')
    assert found.flags == {"seed": "4"}
    assert [word in " ".join(found.doubts) for word in ("--twremat_memlimit", "$SEED", "only running")] == [
        True
    ] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no command that runs train_multi.py"),
        ("python train.py --seed 1\n\npython train.py --seed 2", "the commands on lines 1, 3 differ"),
        ("python train.py --seed 1 \\ \n --n_head 4", "line 2: --n_head is part of no command"),
        ("python train.py \\\n # --seed 1 \\\n --n_head 4", "line 3: --n_head is part of no command"),
        ("\npython train.py --dataset 'a.txt", "line 2: the closing ' is missing"),
        ("python train.py –seed 1", "is neither a flag nor a flag's value"),
        ("python train.py --dataset my data.txt", "'data.txt' is neither a flag"),
        ("e=\npython train.py --dataset $e --seed 1", "--dataset has no value"),
        ("python train.py --fresh_model False", "a switch takes no separate value"),
        ("s=1; go() { python train.py --seed $s; }; s=2; go", "sets s below a function that uses it"),
        ("python train.py --dataset café".encode("latin-1"), "is not UTF-8: byte 0xE9 at offset 29"),
        ("x=aaaa\n" + "x=$x$x\n" * 60, "expands to more than"),
        ("x=(a)\n" + 'x+=("${x[@]}")\n' * 60, "expands to more than"),
        ("${a:-" * 5000, "more than 50 deep"),
        ("( " * 5000, "more than 100 deep"),
        ("#" * (2 << 20), "longer than the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_script_that_could_be_misread_is_refused_by_name(launch, text, message):
    with pytest.raises(UserError) as refusal:
        launch(text)
    assert "old é.sh" in str(refusal.value) and message in str(refusal.value)


FRAGMENTS = [
    *"\"'`\\$(){}[]<>|&;=#\n\t é\0",
    "${",
    "$(",
    "((",
    ":-",
    "<<E\n",
    "E\n",
    "x",
    "x=",
    "x+=",
    "$x",
    "=(",
]
FRAGMENTS += [
    "if ",
    "fi ",
    "for ",
    "cd ",
    "function ",
    "export ",
    "PWD=",
    "python train.py ",
    "--seed ",
    *("\n!", "\n%", "%x%", "set ", "^", "finetune(s,", "gpt_2_simple finetune "),
    "--",
]


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join), min_size=20, max_size=20))
def test_any_text_is_read_or_refused(tmp_path_factory, texts):
    for text, suffix in zip(texts, [".sh", ".sh", ".bat", ".py"] * 5, strict=True):
        path = tmp_path_factory.getbasetemp() / f"fuzzed{suffix}"
        path.write_bytes(text.encode())
        with contextlib.suppress(UserError):
            assert all(
                shell.UNKNOWN not in (value or "") for value in script.read(path, "gpt2", "r").flags.values()
            )


PIECES = [
    "w",
    "é",
    "=",
    " ",
    " ",
    "\\\n",
    "\\ ",
    "\\$",
    "''",
    '""',
    "'a  $v'",
    '"a\\"\\b $v"',
    "$v",
    "${v}",
    '"$v"',
]
PIECES += [
    "${e}",
    '"$e"',
    "${e:-x y}",
    '"${u:-x y}"',
    "${e-z}",
    '"${list[@]}"',
    "${list[@]}",
    "${list}",
    "-#",
    "$'q'",
]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@given(
    st.lists(st.sampled_from(PIECES), max_size=12).map(lambda pieces: "".join(pieces).replace("$v", "${v}"))
)
def test_words_split_as_bash_splits_them(words):
    text = f"v=' 1  2 '; e=; list=(p 'q r')\nprintf '%s|' first {words} last"
    expected = subprocess.run(
        ["bash", "--norc"], input=text.encode(), capture_output=True, check=True, env={}
    )
    assert "|".join(shell.read(text).commands[-1].words[2:]) + "|" == expected.stdout.decode()
