"""Running the tests that all backends share on a card, or on Triton's interpreter."""

from collections import Counter
from functools import wraps
from itertools import count

from races import check_levels

from torchbp.inference import exact
from torchbp.inference.engine import Answer, Engine
from torchbp.inference.passer import Passer

# The interpreter is hundreds of times slower than the other backends. It takes one in so many of
# a test's parameters, and of a property's examples.
_PARAMETERS, _EXAMPLES = 5, 25


def move_engines(patch, backend, device):
    """Engines with this backend work on `device`, and hand their answers to the tests' CPU."""
    construct = Engine.__init__

    def construct_there(self, model, **options):
        if options.get("backend") == backend and options.get("device") is None:
            options["device"] = device
        construct(self, model, **options)

    def fetched(solve):
        return lambda *a, **k: Answer(*[p if p is None else p.cpu() for p in solve(*a, **k)])

    patch.setattr(Engine, "__init__", construct_there)
    patch.setattr(exact, "_solve", fetched(exact._solve))
    patch.setattr(Passer, "answer", fetched(Passer.answer))


def interpret(patch):
    from triton.runtime import interpreter

    # A launch has patched the language already. Doing so for each call takes a third of the time.
    def call(self, *arguments, **options):
        if self.fn.__module__.startswith("triton."):
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*arguments, **options)

    patch.setattr(interpreter.InterpretedFunction, "__call__", call)
    watch_for_races(patch)


def affordable(tests):
    seen = Counter()
    for test in tests:
        if not test.get_closest_marker("large"):
            if seen[test.function] % _PARAMETERS == 0:
                yield test
            seen[test.function] += 1


def thin_examples(patch, hypothesis):
    check, turns = hypothesis.inner_test, count()

    @wraps(check)
    def check_some(*arguments, **options):
        # The first few examples are trivial.
        if next(turns) % _EXAMPLES == 6:
            check(*arguments, **options)

    patch.setattr(hypothesis, "inner_test", check_some)


def watch_for_races(patch):
    """The interpreter runs one thread, so every circuit is checked for what several could do."""
    from torchbp.backends.triton import assembly, launching

    def assemble(circuit, kept):
        check_levels(assembled := assembly.assemble(circuit, kept), circuit.lasting)
        return assembled

    patch.setattr(launching, "assemble", assemble)
