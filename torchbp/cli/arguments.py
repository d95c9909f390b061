"""The commands and their options. Nothing here imports torch, so help is immediate.

The command NAME is `run(arguments)` in the module `torchbp.cli.NAME`.
"""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

ENGINES = {
    "clique-tree": "CliqueTreeBP",
    "elimination": "VariableElimination",
    "polytree": "PolytreeBP",
    "loopy": "LoopyBP",
}
BACKENDS = ("auto", "numba", "triton", "einsum")
LOOPY_OPTIONS = ("max_iter", "tol", "damping")
ROW_FORMATS = ("csv", "tsv", "parquet")

_CASES_HELP = "CSV, TSV, Parquet or UAI .evid; - is stdin"
_MODEL = "examples/espresso.bif"
_EXAMPLES = {
    "query": [
        "--evidence taste=sour shot_time=fast",
        "--cases examples/cases.csv --keep id -o scores.parquet",
        "--cases - --keep id --targets grind < examples/cases.csv",
        "--engine loopy --format mar",
    ],
    "fit": ["--cases examples/cases.csv --keep id --prior 1 -o fitted.bif"],
    "mpe": ["--evidence taste=sour", "--cases examples/cases.csv --keep id --targets grind water"],
    "sample": ["-n 1000 --seed 1 -o shots.csv", "--cases examples/cases.csv --keep id"],
    "info": ["--variables"],
    "convert": ["espresso.net"],
    "plot": ["--evidence taste=sour -o espresso.png", "--graph clique-tree -o cliques.svg"],
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torchbp: {message}. See {self.prog} --help.\n")


def parse(argv: Sequence[str] | None) -> Namespace:
    """The options. Wrong ones end the process, with status 2."""
    program = _Parser(
        prog="torchbp",
        description="Inference in discrete Bayesian and Markov networks.",
        epilog=_examples(*_EXAMPLES),
        formatter_class=RawDescriptionHelpFormatter,
    )
    program.add_argument("--version", action="version", version=f"torchbp {version('torchbp')}")
    commands = program.add_subparsers(title="commands", dest="command", required=True)
    for add in _add_query, _add_mpe, _add_sample, _add_fit, _add_info, _add_convert, _add_plot:
        add(commands)
    arguments = program.parse_args(argv)
    if conflict := _conflict(vars(arguments)):
        commands.choices[arguments.command].error(conflict)
    return arguments


def _conflict(options: dict[str, Any]) -> str | None:
    if options.get("keep") and options["cases"] is None:
        return "--keep copies columns of a file, so it needs --cases"
    if options["command"] == "fit":
        streams_stdin = options["stream"] and options["cases"] == "-"
        return "--stream reads the cases many times, so it needs a file" if streams_stdin else None
    for name in LOOPY_OPTIONS:
        if options.get(name) is not None and options["engine"] != "loopy":
            return f"--{name.replace('_', '-')} needs --engine loopy"
    if options["command"] == "mpe" and options["targets"] and options["engine"] == "loopy":
        return "--targets sums the other variables out, so it needs an exact engine"
    if options["command"] == "sample" and options["count"] < 1:
        return "--count must be at least 1"
    if options["command"] == "sample" and not 0 <= (options["seed"] or 0) < 2**64:
        return "--seed must be at least 0 and under 2**64"
    if options.get("graph") and (options["evidence"] or options["targets"]):
        return "--graph draws no posterior, so it takes no --evidence or --targets"
    return None


def _add_query(commands: Any) -> None:
    query = _command(
        commands,
        "query",
        "posterior marginals, for one case or a file of cases",
        "Print the posterior marginals of one case, or write a row for each case of a\n"
        "file: the kept columns, then a VAR=STATE column for each state, then log_evidence.",
    )
    _add_evidence(query)
    _add_cases(query)
    _add_list(query, "--targets", "VAR", "the variables to report (default: all)")
    _add_output(query, [*ROW_FORMATS, "mar", "pr"])
    _add_engine(query)


def _add_fit(commands: Any) -> None:
    fit = _command(
        commands,
        "fit",
        "learn a network's tables from a file of cases",
        "Learn the tables of a Bayesian network: by counting if the cases are complete,\n"
        "and by EM if cells or whole columns are missing.",
        usage="--cases FILE -o FILE [options]",
    )
    add = fit.add_argument
    add("--cases", metavar="FILE", required=True, help=_CASES_HELP)
    add("-o", "--output", metavar="FILE", required=True, help="the fitted network")
    _add_list(fit, "--keep", "COLUMN", "columns that are not variables, such as an id")
    add("--weights", metavar="COLUMN", help="the column with each case's weight")
    add("--prior", type=float, metavar="COUNT", help="added to each cell's count (default: 0)")
    _add_list(fit, "--freeze", "VAR", "variables whose tables stay as they are")
    add("--start", choices=["model", "random"], default="model", help="(default: model)")
    add("--restarts", type=int, metavar="N", help="more runs, from random tables")
    add("--seed", type=int, default=0, help="of the random tables (default: 0)")
    add("--max-iter", type=int, metavar="N", help="the most updates (default: 200)")
    add("--tol", type=float, help="the gain for each case at which EM stops (default: 1e-6)")
    add("--stream", action="store_true", help="read the file for each update, to save memory")
    _add_hardware(fit)


def _add_mpe(commands: Any) -> None:
    mpe = _command(
        commands,
        "mpe",
        "the most probable states, for one case or a file of cases",
        "Print the most probable states of one case, or write a row for each case of a\n"
        "file: the kept columns, then a state for each variable, then log_prob.",
    )
    _add_evidence(mpe)
    _add_cases(mpe)
    _add_list(mpe, "--targets", "VAR", "maximise over these, and sum the others out")
    _add_output(mpe, ROW_FORMATS)
    _add_engine(mpe)


def _add_sample(commands: Any) -> None:
    sample = _command(
        commands,
        "sample",
        "exact samples, given any evidence",
        "Write a row for each sample: the kept columns, then a state for each variable.",
    )
    add = sample.add_argument
    add("-n", "--count", type=int, default=1, metavar="N", help="samples per case (default: 1)")
    add("--seed", type=int, help="makes the run repeatable")
    _add_evidence(sample)
    _add_cases(sample)
    _add_list(sample, "--targets", "VAR", "the variables to report (default: all)")
    _add_output(sample, ROW_FORMATS)
    _add_engine(sample, loopy=False)


def _add_info(commands: Any) -> None:
    info = _command(
        commands,
        "info",
        "the size of a model and the cost of exact inference",
        "Print the size of a model, and what all its marginals cost for one case.",
    )
    add = info.add_argument
    add("--variables", action="store_true", help="also list each variable's states and parents")
    _add_hardware(info)


def _add_convert(commands: Any) -> None:
    convert = _command(
        commands,
        "convert",
        "write a model in another format",
        "Read MODEL and write it as OUTPUT. The extensions choose the formats.",
        usage="OUTPUT",
    )
    convert.add_argument("output", metavar="OUTPUT", help="the file to write; .gz compresses it")


def _add_plot(commands: Any) -> None:
    plot = _command(
        commands,
        "plot",
        "draw a model with its posteriors, or a cluster graph",
        "Draw the network with a posterior bar chart in each node, or a cluster graph.",
        usage="-o FILE [options]",
    )
    plot.add_argument("-o", "--output", metavar="FILE", required=True, help="a .png or .svg file")
    _add_evidence(plot)
    _add_list(plot, "--targets", "VAR", "the variables to draw (default: all)")
    plot.add_argument("--graph", choices=["clique-tree", "bethe"], help="draw this cluster graph")
    plot.add_argument("--dpi", type=int, help="the resolution of a PNG (default: 150)")
    _add_engine(plot)


def _command(
    commands: Any, name: str, summary: str, description: str, usage: str = "[options]"
) -> ArgumentParser:
    command = commands.add_parser(
        name,
        help=summary,
        prog=f"torchbp {name}",
        usage=f"torchbp {name} MODEL {usage}",
        description=description,
        epilog=_examples(name),
        formatter_class=RawDescriptionHelpFormatter,
    )
    command.add_argument(
        "model", metavar="MODEL", help="a BIF, XMLBIF, NET, XDSL, UAI or .fg file, gzipped or not"
    )
    return command


def _examples(*commands: str) -> str:
    lines = [f"  torchbp {name} {_MODEL} {rest}" for name in commands for rest in _EXAMPLES[name]]
    return "\n".join(["examples:", *lines])


def _add_list(command: ArgumentParser, option: str, metavar: str, text: str) -> None:
    command.add_argument(option, metavar=metavar, help=text, nargs="+", action="extend", default=[])


def _add_evidence(command: ArgumentParser) -> None:
    _add_list(command, "--evidence", "VAR=STATE", "observations, which apply to every case")


def _add_cases(command: ArgumentParser) -> None:
    command.add_argument("--cases", metavar="FILE", help=_CASES_HELP)
    _add_list(command, "--keep", "COLUMN", "columns of the cases to copy, such as an id")


def _add_output(command: ArgumentParser, formats: Sequence[str]) -> None:
    command.add_argument("-o", "--output", metavar="FILE", help="write here instead of stdout")
    command.add_argument(
        "--format", type=str.lower, choices=formats, help="(default: by the extension of -o)"
    )


def _add_engine(command: ArgumentParser, loopy: bool = True) -> None:
    group = command.add_argument_group("engine")
    add = group.add_argument
    engines = [name for name in ENGINES if loopy or name != "loopy"]
    add("--engine", choices=engines, default="clique-tree", help="(default: clique-tree)")
    _add_hardware(group)
    add("--dtype", choices=["float32", "float64"], default="float32", help="(default: float32)")
    if loopy:
        add("--max-iter", type=int, metavar="N", help="loopy: the most sweeps")
        add("--tol", type=float, help="loopy: the change in the messages at which a case stops")
        add("--damping", type=float, help="loopy: the weight of the old message")


def _add_hardware(command: Any) -> None:
    command.add_argument("--device", help="the torch device, such as cuda (default: cpu)")
    command.add_argument("--backend", choices=BACKENDS, help="(default: auto)")
