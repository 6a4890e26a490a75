"""Kronecker-factored approximations of each parameter's curvature block."""

from __future__ import annotations

from torch import Tensor, nn

from bpext.core.curvature import kronecker
from bpext.core.curvature.kronecker import EXPAND, LARGEST_FACTOR, REDUCE
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.forms import Convolution, Form
from bpext.core.graph.operations import Operation
from bpext.core.kernels.needs import Summary
from bpext.core.kernels.precision import result_dtype
from bpext.core.torch_api import version_of
from bpext.extensions.curvature import Curvature
from bpext.extensions.merging import MergeRule
from bpext.extensions.module_extension import ModuleExtension
from bpext.extensions.secondorder import averaged
from bpext.extensions.secondorder.columns import CurvatureStatistic, checked_mc_samples
from bpext.extensions.secondorder.merge_rules import FactorByFactor
from bpext.extensions.secondorder.reducers import Reducer
from bpext.utils.arguments import positive_integer


class LossHessianStrategy:
    """How the Hessian of the loss is represented."""

    EXACT = "exact"
    SAMPLING = "sampling"
    SUM = "sum"
    CHOICES = (EXACT, SAMPLING, SUM)


class BackpropStrategy:
    """Whether square roots for each sample travel, or one matrix for the batch."""

    SQRT = "sqrt"
    BATCH_AVERAGE = "average"
    CHOICES = (SQRT, BATCH_AVERAGE)


class ExpectationApproximation:
    """How the mean over samples is taken apart."""

    BOTEV_MARTENS = "E[J^T E(H) J]"
    CHEN = "E(J^T) E(H) E(J)"
    CHOICES = (BOTEV_MARTENS, CHEN)


class _SharedSum(kronecker.RunningSum):
    """A sum that multiplies rows once if a layer's weight and its bias both have them."""

    def __init__(self, backward: BackwardPass, extension: HBP) -> None:
        super().__init__(extension.largest_factor)
        self._shared, self._key = backward.shared, (_SharedSum, extension)

    def add_rows(self, rows: Tensor, weight: float = 1) -> None:
        rows = rows.flatten(0, -2)
        place = rows.data_ptr(), rows.shape, rows.stride()
        last_place, product, version, _ = self._shared.pop(self._key, (None,) * 4)
        # The product may have become a result since, which a hook is free to change.
        if place == last_place and version_of(product) == version:
            product = product.clone()
        else:
            product = kronecker.outer_sum(rows, self.largest)
            # The rows are kept, so that no others can come to lie in their place.
            self._shared[self._key] = place, product, version_of(product), rows
        self.add(product, weight)


class _Factors(Reducer):
    def __init__(
        self, extension: HBP, backward: BackwardPass, leaf: Operation, is_bias: bool
    ) -> None:
        self.extension, self.backward, self.leaf, self.is_bias = extension, backward, leaf, is_bias
        self.sums = kronecker.FactorSums(extension.largest_factor, _SharedSum(backward, extension))
        self.inputs_first, self.kind = False, ""

    def add(self, form: Form, summary: Summary, sign: float) -> None:
        if (uses := kronecker.uses_with_factors(form, self.extension.approximation)) is None:
            self.sums.add_block(form, self.is_bias)
            return
        if not self.kind:
            self.kind = self.extension.approximation or kronecker.default_approximation(uses)
            self.inputs_first = kronecker.inputs_come_first(uses[0])
            self.sums.add_inputs(uses, self.kind)
            if isinstance(uses[0], Convolution) and uses[0].geometry.transposed:
                averaged.warn_of_transposition(self.backward, self.leaf)
        self.sums.add_outputs(uses, self.kind)

    def result(self) -> list[Tensor]:
        dtype = result_dtype(self.leaf.leaf)
        outputs = kronecker.as_factor(self.sums.outputs.total()).to(dtype)
        if not self.kind:
            factors, text = [outputs], "diagonal" if outputs.is_sparse else "exact block"
            if kronecker.is_diagonal_only(self.leaf.leaf.shape):
                names = self.backward.shared.setdefault(kronecker.lost_factors, {})
                names[self.backward.wanted[self.leaf]] = None
                self.backward.warn(*kronecker.lost_factors(list(names)), replaces=True)
        else:
            inputs = self.sums.input_factor().to(dtype)
            kronecker.as_mean(inputs, self.sums.terms, self.kind)
            factors = [inputs, outputs] if self.inputs_first else [outputs, inputs]
            sides = " x ".join(f"{len(f)}{' (sparse)' * f.is_sparse}" for f in factors)
            text = f"Kronecker factors {sides}, {self.kind}"
        self.backward.note(self.leaf, f"{self.extension.savefield}: {text}")
        return factors


def _biases(plan: Plan) -> set[Operation]:
    """Find the biases of linear layers and convolutions, whose blocks are exact at any size."""
    uses = (use for uses in plan.uses.values() for use in uses)
    found = {use.edge.op for use in uses if use.bound and use.bound.is_bias}
    for ruled in plan.calls:
        if isinstance(ruled.call.module, averaged.LAYERS):
            found.update(ruled.leaves)
    return {leaf for leaf in found if len(leaf.shapes[0]) == 1}


class HBP(CurvatureStatistic):
    """Hessian backpropagation, the base class of `KFAC`, `KFLR` and `KFRA`.

    The result is a list of matrices whose Kronecker product approximates the block of the
    flattened parameter: `[B, A]` for a weight [out, in], and `[B]` for anything else.

    Args:
        curv_type: A constant of `Curvature`. It matters with the batch average only.
        loss_hessian_strategy: `EXACT` with `SQRT`, or `SUM` with `BATCH_AVERAGE`.
        backprop_strategy: See above.
        ea_strategy: `ExpectationApproximation.BOTEV_MARTENS`.
        savefield: The attribute of each parameter that receives the result.
    """

    reads_factors = True
    approximation: str | None = None
    largest_factor = LARGEST_FACTOR
    _COMBINATIONS: tuple[tuple[str, str], ...] = (
        (LossHessianStrategy.EXACT, BackpropStrategy.SQRT),
        (LossHessianStrategy.SUM, BackpropStrategy.BATCH_AVERAGE),
    )

    def __init__(
        self,
        curv_type: str,
        loss_hessian_strategy: str,
        backprop_strategy: str,
        ea_strategy: str,
        savefield: str = "hbp",
    ) -> None:
        if curv_type not in Curvature.CHOICES:
            raise ValueError(f"curv_type must be one of {Curvature.CHOICES}, not {curv_type!r}.")
        if (loss_hessian_strategy, backprop_strategy) not in self._COMBINATIONS:
            raise ValueError(
                f"HBP cannot combine loss_hessian_strategy={loss_hessian_strategy!r} with "
                f"backprop_strategy={backprop_strategy!r}. Use one of {self._COMBINATIONS}, or "
                "KFAC for sampling."
            )
        if ea_strategy != ExpectationApproximation.BOTEV_MARTENS:
            raise ValueError(
                f"HBP does not offer ea_strategy={ea_strategy!r}. "
                "Use ExpectationApproximation.BOTEV_MARTENS."
            )
        self.curv_type, self.loss_hessian_strategy = curv_type, loss_hessian_strategy
        self.backprop_strategy, self.ea_strategy = backprop_strategy, ea_strategy
        is_averaged = backprop_strategy == BackpropStrategy.BATCH_AVERAGE
        self.adds_residuals = is_averaged and curv_type != Curvature.GGN
        # The factors are those of each layer's inputs and gradients, however these came about.
        self.allows_batch_statistics = not is_averaged
        super().__init__(savefield)

    def _set_options(self, approximation: str | None, largest_factor: int) -> None:
        if approximation not in (None, EXPAND, REDUCE):
            raise ValueError(
                f'approximation must be "expand", "reduce" or None, not {approximation!r}.'
            )
        self.approximation = approximation
        self.largest_factor = positive_integer(largest_factor, "largest_factor must be")

    def serves_compiled_regions(self) -> bool:
        return self.backprop_strategy == BackpropStrategy.SQRT

    def get_curv_type(self) -> str:
        return self.curv_type

    def get_loss_hessian_strategy(self) -> str:
        return self.loss_hessian_strategy

    def get_backprop_strategy(self) -> str:
        return self.backprop_strategy

    def get_ea_strategy(self) -> str:
        return self.ea_strategy

    def get_module_extension(self, module: type[nn.Module]) -> ModuleExtension | None:
        rule = super().get_module_extension(module)
        if self.backprop_strategy == BackpropStrategy.SQRT or module in self._module_exts:
            return rule
        return averaged.rule_from(module, rule)

    def reducer(self, backward: BackwardPass, plan: Plan, leaf: Operation, columns: int) -> Reducer:
        biases = backward.planned((_biases, plan), lambda: _biases(plan))
        return _Factors(self, backward, leaf, leaf in biases)

    def check_memory(self, backward: BackwardPass, plan: Plan, columns: int) -> None:
        kronecker.require_room([leaf.leaf for leaf in plan.leaves], self.largest_factor)

    def merge_rule(self) -> MergeRule:
        rule = FactorByFactor()
        if self.backprop_strategy != BackpropStrategy.SQRT:
            rule.obstacle = (
                "it averages over the batch at every layer, so the factors for all samples do not "
                "follow from those of the batches. Use KFLR or KFAC."
            )
        return rule

    def start(self, backward: BackwardPass) -> None:
        if self.backprop_strategy == BackpropStrategy.SQRT:
            super().start(backward)
        else:
            averaged.start(self, backward, self.curv_type)


class KFAC(HBP):
    """Writes `kfac`: Kronecker factors of the Gauss-Newton matrix, from sampled columns.

    Args:
        mc_samples: The number of columns.
        approximation: "expand" or "reduce", for weights that are shared over positions. The
            default is BackPACK's scaling for plain convolutions, and "expand" for all else.
        largest_factor: A wider factor is replaced by its diagonal, as a sparse matrix.
    """

    _COMBINATIONS = ((LossHessianStrategy.SAMPLING, BackpropStrategy.SQRT),)

    def __init__(
        self,
        mc_samples: int = 1,
        approximation: str | None = None,
        *,
        largest_factor: int = LARGEST_FACTOR,
    ) -> None:
        strategies = LossHessianStrategy.SAMPLING, BackpropStrategy.SQRT
        super().__init__(Curvature.GGN, *strategies, ExpectationApproximation.BOTEV_MARTENS, "kfac")
        self._mc_samples = checked_mc_samples(mc_samples)
        self._set_options(approximation, largest_factor)


class KFLR(HBP):
    """Writes `kflr`: as `KFAC`, from the exact columns."""

    def __init__(
        self, approximation: str | None = None, *, largest_factor: int = LARGEST_FACTOR
    ) -> None:
        strategies = LossHessianStrategy.EXACT, BackpropStrategy.SQRT
        super().__init__(Curvature.GGN, *strategies, ExpectationApproximation.BOTEV_MARTENS, "kflr")
        self._set_options(approximation, largest_factor)


class KFRA(HBP):
    """Writes `kfra`: Kronecker factors from one matrix, which is averaged at every layer.

    It serves chains of layers whose parameters are those of Linear and of convolutions.
    """

    def __init__(self) -> None:
        strategies = LossHessianStrategy.SUM, BackpropStrategy.BATCH_AVERAGE
        super().__init__(Curvature.GGN, *strategies, ExpectationApproximation.BOTEV_MARTENS, "kfra")
