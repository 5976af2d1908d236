"""A finding moves to where the user chose the value: the line that is marked `# here`."""

import runpy

import pytest
from applying import apply_edit

PARSER = "parser = argparse.ArgumentParser()\n"
CONFIG = "@dataclasses.dataclass\nclass Config:\n    depth: int = 2\n"
USE = "optimizer = SGD(ps, lr={})"

IN_SOURCE = {
    "literal": ("optimizer = SGD(ps, lr=0.3)  # here", "lower it"),
    "literal on its own line": ("optimizer = SGD(\n ps,\n lr=0.3,  # here\n)", "lower it"),
    "constant": ("LR = 0.3  # here\nprint(LR)\noptimizer = SGD(ps, LR)", "set `LR` to 0.03"),
    "reassigned": ("lr = 0.3\nlr = 0.3  # here\noptimizer = SGD(ps, lr=lr)\nlr = 0.3", "`lr`"),
    "branch": (
        "if not ps:\n lr = 0.1\nelse:\n lr = 0.3  # here\noptimizer = SGD(ps, lr=lr)",
        "`lr`",
    ),
    "unpacked": ("N, RATE = 5, 0.3  # here\noptimizer = SGD(ps, lr=RATE)", "set `RATE` to 0.03"),
    "scaled": (
        "BASE_LR = 0.1  # here\nworld = 4\nlr = BASE_LR * world\noptimizer = SGD(ps, lr=lr)",
        "set `BASE_LR` to 0.01",
    ),
    "scaled in place": ("lr = 0.1  # here\nlr *= 4\noptimizer = SGD(ps, lr=lr)", "`lr` to 0.01"),
    "computed": ("lr = len(ps) / 10  # here\noptimizer = SGD(ps, lr=lr)", "`lr` to 0.02"),
    "parameter": (
        "def make(lr):\n return SGD(ps, lr=lr)\nmake(0.3)\noptimizer = make(0.3)  # here",
        "pass `lr=0.03`",
    ),
    "default": (
        "def new_sgd(lr=0.3):  # here\n return SGD(ps, lr=lr)\noptimizer = new_sgd()",
        "set `lr` to 0.03",
    ),
    "default that others rely on": (
        "def make(lr=0.3):\n return SGD(ps, lr=lr)\nmake()\noptimizer = make()  # here",
        "pass `lr=0.03`",
    ),
    "attribute": (
        "class A:\n def __init__(self, lr=0.3):\n  self.lr = lr\n def make(self):\n"
        "  return SGD(ps, lr=self.lr)\na = A(lr=0.3)  # here\noptimizer = a.make()",
        "pass `lr=0.03`",
    ),
    "attribute of a base class": (
        "class A:\n def __init__(self, lr):\n  self.lr = lr\nclass B(A):\n def __init__(self):\n"
        "  super().__init__(0.3)  # here\noptimizer = SGD(ps, lr=B().lr)",
        "pass `lr=0.03`",
    ),
    "hparams": (
        "class A:\n def __init__(self, lr=0.3):  # here\n"
        "  self.hparams = types.SimpleNamespace(**locals_of(lr))\n def make(self):\n"
        "  return SGD(ps, lr=self.hparams.lr)\nlocals_of = lambda lr: {'lr': lr}\n"
        "optimizer = A().make()",
        "set `lr` to 0.03",
    ),
    "field": (
        CONFIG + "    lr: float = 0.3  # here\nc = Config(3)\n" + USE.format("c.lr"),
        "set `Config.lr` to 0.03",
    ),
    "field that is given": (
        CONFIG + "    lr: float = 0.3\nc = Config(3, 0.3)  # here\n" + USE.format("c.lr"),
        "pass `lr=0.03`",
    ),
    "field that is assigned": (
        CONFIG + "    lr: float = 0.3\nc = Config()\nc.lr = 0.3  # here\n" + USE.format("c.lr"),
        "`c.lr`",
    ),
    "nested field": (
        CONFIG + "    lr: float = 0.3  # here\n@dataclasses.dataclass\nclass All:\n"
        "    optim: Config = dataclasses.field(default_factory=Config)\n"
        + USE.format("All().optim.lr"),
        "`Config.lr`",
    ),
    "class": ("class CFG:\n lr = 0.3  # here\n" + USE.format("CFG.lr"), "`CFG.lr`"),
    "dict": (
        "c = {'a': {'lr': 0.3},\n 'b': {'lr': 0.3}}  # here\n" + USE.format("c['b']['lr']"),
        "set `lr` to 0.03",
    ),
    "kwargs": (
        "def make(**kwargs):\n return SGD(ps, **kwargs)\noptions = dict(lr=0.3)  # here\n"
        "optimizer = make(**options)",
        "set `lr` to 0.03",
    ),
    "group": (
        "LR = 0.3  # here\noptimizer = SGD([{'params': ps, 'lr': LR}], lr=0.1)",
        "`LR`",
    ),
    "default of a flag": (
        PARSER + "parser.add_argument('-l', '--learning-rate', default=0.3)  # here\n"
        "def main(args):\n return SGD(ps, lr=args.learning_rate)\n"
        "optimizer = main(parser.parse_args())",
        "pass `--learning-rate 0.03`, or make that the default",
    ),
    "flag that is scaled and kept on self": (
        PARSER + "parser.add_argument('--lr', default=0.1)  # here\nclass T:\n"
        " def __init__(self, args):\n  self.args = args\n def make(self):\n"
        "  return SGD(ps, lr=self.args.lr)\nopts = parser.parse_args()\nopts.lr = opts.lr * 4\n"
        "optimizer = T(opts).make()",
        "pass `--lr 0.01`",
    ),
    "preset": (
        "P = {'a': dict(lr=0.3),\n 'b': dict(lr=0.3)}  # here\nname = 'b'\n"
        + USE.format("P[name]['lr']"),
        "set `lr` to 0.03",
    ),
    "unset variable": (
        "LR = float(os.getenv('NO_SUCH_LR', '0.3'))  # here\n" + USE.format("LR"),
        "set `LR` to 0.03",
    ),
    "torch's default": ("optimizer = SGD(ps)  # here", "pass `lr=0.0001` to this call"),
    # The search stops where it can show no more.
    "two equal branches": (
        "lr = 0.3\nif not ps:\n lr = 0.3\noptimizer = SGD(ps, lr=lr)  # here",
        "lower it",
    ),
    "changed unseen": (
        "c = {'lr': 0.3}\nfor k in c: c[k] = 0.5\noptimizer = SGD(ps, lr=c['lr'])  # here",
        "lower it",
    ),
    "another use": (
        "SMALL = 0.3\nnoise = SMALL * 2\noptimizer = SGD(ps, lr=SMALL)  # here",
        "lower it",
    ),
    "another optimizer": (
        "LR = 0.3\nother = torch.optim.Adam(ps, lr=LR)\noptimizer = SGD(ps, lr=LR)  # here",
        "lower it",
    ),
    "recursion": (
        "def f(n):\n return f(n - 1) if n else sum([0.3])\noptimizer = SGD(ps, lr=f(2))  # here",
        "lower it",
    ),
}


@pytest.mark.parametrize("case", IN_SOURCE)
def test_a_value_is_followed_through_the_source(project, case):
    script, fix = IN_SOURCE[case]
    [finding] = project(script)
    assert "# here" in finding.source
    assert fix in finding.fix
    before = rate_of_a_plain_run()
    apply_edit(finding)
    assert rate_of_a_plain_run() == pytest.approx(before / 10)


def rate_of_a_plain_run():
    return runpy.run_path("train.py", run_name="__main__")["optimizer"].param_groups[0]["lr"]


def test_the_call_stays_as_a_related_line(project):
    [finding] = project("LR = 0.3\noptimizer = SGD(ps, lr=LR)")
    assert finding.source[slice(*finding.span)] == "0.3"
    assert [each.source for each in finding.related] == ["optimizer = SGD(ps, lr=LR)"]


@pytest.mark.parametrize(
    "script",
    [
        "from conf.base import LR\n" + USE.format("LR"),
        "from conf.base import *\n" + USE.format("LR"),
        "import conf.base\n" + USE.format("conf.base.LR"),
        "from conf import base as b\n" + USE.format("b.LR"),
        "from conf import rate\n" + USE.format("rate()"),
    ],
)
def test_a_constant_in_another_file(project, script):
    package = "from .base import LR as R\ndef rate():\n return R\n"
    [finding] = project(script, {"conf/__init__.py": package, "conf/base.py": "\nLR = 0.3\n"})
    assert (finding.file, finding.line) == ("conf/base.py", 2)
    assert apply_edit(finding) == {"conf/base.py": "\nLR = 0.03\n"}


@pytest.mark.parametrize("argv", ["--lr 0.3", "--lr=3e-1", "--lr 5 --lr 0.3"])
def test_a_flag_on_the_command_line(project, argv):
    script = PARSER + "parser.add_argument('--lr', type=float, default=0.3)\n"
    [finding] = project(script + USE.format("parser.parse_args().lr"), argv=argv)
    assert "add_argument" in finding.source
    assert finding.evidence == ["the command line set `--lr` to 0.3"]
    assert finding.fix == "pass `--lr 0.03` on the command line: lower it"
    assert finding.edits == []
    assert finding.no_edit.startswith("`--lr` was given on the command line")


@pytest.mark.parametrize("argv", ["", "--rate 0.5"])
def test_an_option_of_click(project, argv):
    script = """
    import click
    @click.command()
    @click.option("--rate", "lr", default=0.3)
    def main(lr):
        return SGD(ps, lr=lr)
    optimizer = main(standalone_mode=False)
    """
    [finding] = project(script, argv=argv)
    assert "click.option" in finding.source
    assert f"--rate {'0.05' if argv else '0.03'}" in finding.fix
    assert finding.edits == [] if argv else "default=0.03)" in apply_edit(finding)["train.py"]


def test_an_environment_variable(project, monkeypatch):
    monkeypatch.setenv("RATE", "0.5")
    [finding] = project("LR = float(os.environ.get('RATE', 0.5))\n" + USE.format("LR"))
    assert finding.fix == "set the environment variable `RATE` to 0.05: lower it"
    assert finding.edits == [] and "environment" in finding.no_edit


FILES = {
    "yaml": ("import yaml\nc = yaml.safe_load(f)", "é: 1\nd:\n  lr: 0.3\ng:\n  lr: 0.3  # é\n"),
    "json": ("c = json.load(f)", '{"é": [1, {}],\n"d": {\n"lr": 0.3},\n"g": {\n"lr": 0.3\n}}'),
    "toml": ("c = tomllib.loads(f.read())", '"é" = "lr = 0.3"\n[d]\nlr = 0.3\n[g]\nlr = 0.3\n'),
}


@pytest.mark.parametrize("suffix", FILES)
@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_key_in_a_file(project, suffix, start, newline):
    load, text = FILES[suffix]
    name = f"my réglages.{suffix}"
    script = f"f = open('{name}', encoding='utf-8-sig')\n{load}\nf.close()\n"
    files = {name: start + text.replace("\n", newline)}
    [finding] = project(script + USE.format("c['g']['lr']"), files)
    assert (finding.file, finding.line) == (name, 5)
    assert finding.source[slice(*finding.span)].replace('"', "") in ("lr: 0.3", "lr = 0.3")
    assert finding.fix == f"set `g.lr` in {name} to 0.03: lower it"
    assert apply_edit(finding) == {name: "0.03".join(files[name].rsplit("0.3", 1))}


LOAD = "import yaml\nc = yaml.safe_load(pathlib.Path('c.yaml').read_text())\n"


@pytest.mark.parametrize(("argv", "file"), [("", "c.yaml"), ("--lr 0.3", "train.py")])
def test_a_file_overrides_a_default_and_a_flag_overrides_both(project, argv, file):
    script = f"{LOAD}{PARSER}parser.add_argument('--lr', type=float, default=0.3)\n"
    script += "parser.set_defaults(**c)\n" + USE.format("parser.parse_args().lr")
    [finding] = project(script, {"c.yaml": "lr: 0.3\n"}, argv)
    assert finding.file == file


def test_a_file_that_fills_a_dataclass(project):
    script = f"{LOAD}{CONFIG}    lr: float = 0.1\n" + USE.format("Config(**c['optim']).lr")
    [finding] = project(script, {"c.yaml": "base: &r 0.3\noptim:\n  lr: *r\n"})
    assert (finding.file, finding.line) == ("c.yaml", 1)
    assert apply_edit(finding) == {"c.yaml": "base: &r 0.03\noptim:\n  lr: *r\n"}


def test_a_file_that_did_not_give_the_value_is_not_blamed(project):
    script = f"{LOAD}{PARSER}parser.add_argument('--lr', default=0.3)  # here\n"
    [finding] = project(script + USE.format("parser.parse_args().lr"), {"c.yaml": "lr: 0.3\n"})
    assert "# here" in finding.source


def test_only_the_key_is_quoted_from_a_line_with_others(project):
    [finding] = project(LOAD + USE.format("c['lr']"), {"c.yaml": "{pin: abc, lr: 0.3, to: me}"})
    assert finding.source == "... lr: 0.3 ..."
    assert finding.edits[0].replacements[0].source == "{pin: XXX, lr: 0.3, to: XX}\n"
    assert apply_edit(finding) == {"c.yaml": "{pin: abc, lr: 0.03, to: me}"}


def test_a_small_number_is_written_as_yaml_reads_it(project):
    [finding] = project(LOAD + USE.format("c['lr']"), {"c.yaml": "lr: 0.0001  # why\n"})
    assert apply_edit(finding) == {"c.yaml": "lr: 1.0e-05  # why\n"}


@pytest.mark.parametrize(
    ("key", "call"), [("  # stepdoctor: ignore", ""), ("", "# stepdoctor: ignore")]
)
def test_an_ignore_comment_counts_on_either_line(project, key, call):
    assert project(LOAD + USE.format("c['lr']") + call, {"c.yaml": f"lr: 0.3{key}\n"}) == []


def test_a_length_that_the_loop_shares_stays_at_the_call(project):
    script = "TOTAL_STEPS = 3\nfor _ in range(TOTAL_STEPS): pass\n" + USE.format("TOTAL_STEPS")
    [finding] = project(script, concept="total_steps")
    assert "SGD" in finding.source


def test_the_search_runs_none_of_the_users_code(project, capsys):
    script = """
    class Config:
        @property
        def lr(self):
            print("read")
            return 0.3
    config = Config()
    optimizer = SGD(ps, lr=config.lr)
    """
    assert len(project(script)) == 1
    assert capsys.readouterr().out == "read\n"


def test_a_link_to_another_key_is_followed(project):
    script = LOAD + "c['optim'].update(lr=c['base'])\n"
    files = {"c.yaml": "optim:\n  lr: ${base}\nbase: 0.3\n"}
    [finding] = project(script + USE.format("c['optim']['lr']"), files)
    assert (finding.file, finding.line) == ("c.yaml", 3)


def test_a_search_with_too_many_alternatives_is_given_up(project):
    steps = "".join(f"a{n + 1} = a{n} if ps else a{n}\n" for n in range(14))
    [finding] = project(f"a0 = 0.3\n{steps}" + USE.format("a14"))
    assert "SGD" in finding.source
