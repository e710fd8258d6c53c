"""Our losses, written in ONNX's plain operators."""

from fastops._support.arrays import FLOAT64, INT64
from fastops.files.onnx.emitter import Emitter
from fastops.files.onnx.translations import Named, translates, weighted


def _reduced(o: Emitter, losses: str, reduction: str, count: str) -> str:
    if reduction == "none":
        return losses
    total = o.ReduceSum(o.Cast(losses, to=FLOAT64), keepdims=0)
    return total if reduction == "sum" else o.Div(total, o.Cast(count, to=FLOAT64))


@translates("cross_entropy")
def _cross_entropy(
    o: Emitter, logits: Named, labels: str, weight: str | None, ignore_index: int, smoothing: float, reduction: str
) -> str:
    ignored, surprise = o.Equal(labels, o.number(ignore_index, INT64)), o.Neg(o.LogSoftmax(logits, axis=1))
    labels, surprise = (
        o.Where(ignored, o.number(0, INT64), labels),
        weighted(o, weight, surprise) if weight else surprise,
    )
    losses = o.Squeeze(o.GatherElements(surprise, o.Unsqueeze(labels, (1,)), axis=1), (1,))
    if smoothing:
        losses = o.Add(o.Mul(losses, 1 - smoothing), o.Mul(o.ReduceMean(surprise, (1,), keepdims=0), smoothing))
    shares = o.Where(ignored, 0, o.Gather(weight, labels) if weight else 1)
    return _reduced(o, o.Where(ignored, 0, losses), reduction, o.ReduceSum(shares, keepdims=0))


@translates("kd_loss")
def _kd_loss(o: Emitter, student: Named, teacher: str, temperature: float, reduction: str) -> str:
    own, wanted = (o.LogSoftmax(o.Div(logits, temperature), axis=1) for logits in (student, teacher))
    losses = o.ReduceSum(weighted(o, o.Exp(wanted), o.Sub(wanted, own)), (1,), keepdims=0)
    return _reduced(o, o.Mul(losses, temperature**2), reduction, o.number(student.shape[0], INT64))
