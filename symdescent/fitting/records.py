"""The results of `fit` and `mle` as records. See `symdescent.api.storage`."""

from symdescent.api.storage import results
from symdescent.api.storage.arguments import encode_start_bounds_and_fixed
from symdescent.api.storage.expressions import decode_expression, encode_expression
from symdescent.api.storage.methods import decode_method, encode_method
from symdescent.api.storage.records import Codec, Record, decode_record, encode_record
from symdescent.fitting.covariance import CovarianceFactor
from symdescent.fitting.groups import Groups
from symdescent.fitting.model import Model
from symdescent.fitting.requests import FitRequest, LikelihoodRequest, Request
from symdescent.fitting.results import Estimate, Fit
from symdescent.fitting.robust import RobustLoss
from symdescent.solvers.registry import convert_to_method


def _encode_estimate(result: Estimate) -> Record:
    covariance = result.covariance_factor
    return results.encode_result(result) | {
        "data": dict(result.data),
        "row_count": int(result.rows),
        "covariance": {
            "factor": covariance.factor,
            "rank": int(covariance.rank),
            "unidentified": covariance.unidentified_mask,
            "on_bound": covariance.active_bound_mask,
            "null_space": covariance.null_space,
        },
    }


def _decode_estimate_fields(record: Record) -> Record:
    covariance = record["covariance"]
    return results.decode_result_fields(record) | {
        "data": record["data"],
        "rows": record["row_count"],
        "covariance_factor": CovarianceFactor(
            factor=covariance["factor"],
            rank=covariance["rank"],
            unidentified_mask=covariance["unidentified"],
            active_bound_mask=covariance["on_bound"],
            null_space=covariance["null_space"],
        ),
    }


def _decode_estimate(record: Record) -> Estimate:
    return Estimate(**_decode_estimate_fields(record))


def _encode_fit(result: Fit) -> Record:
    return _encode_estimate(result) | {
        "model": _encode_model(result.model),
        "rss": float(result.rss),
        "absolute_sigma": result.has_known_errors,
        "loss": encode_expression(result.loss),
        "scale": None if result.scale is None else float(result.scale),
    }


def _decode_fit(record: Record) -> Fit:
    return Fit(
        **_decode_estimate_fields(record),
        model=_decode_model(record["model"]),
        rss=record["rss"],
        has_known_errors=record["absolute_sigma"],
        loss=decode_expression(record["loss"]),
        scale=record["scale"],
    )


def _encode_model(model: Model) -> Record:
    return {
        "left": encode_expression(model.left),
        "right": encode_expression(model.right),
        "columns": list(model.columns),
        "parameters": list(model.parameters),
        "sigma": model.sigma,
        "text": model.source_text,
    }


def _decode_model(record: Record) -> Model:
    return Model(
        left=decode_expression(record["left"]),
        right=decode_expression(record["right"]),
        columns=tuple(record["columns"]),
        parameters=tuple(record["parameters"]),
        sigma=record["sigma"],
        source_text=record["text"],
    )


def _encode_groups(result: Groups) -> Record:
    return {
        "by": result.by,
        "labels": result.groups,
        "status": result.status,
        "messages": result.messages,
        "x": result.x,
        "stderr": result.standard_errors,
        "fun": result.fun,
        "nit": result.nit,
        "row_spans": result.row_spans,
        "data": dict(result.data),
        "request": _encode_request(result.request),
        "parameter_shapes": results.encode_shapes(result.shapes),
        "fixed": dict(result.fixed),
        "results": [[index, encode_record(member)] for index, member in result._results.items()],
    }


def _decode_groups(record: Record) -> Groups:
    return Groups(
        by=record["by"],
        groups=record["labels"],
        status=record["status"],
        messages=record["messages"],
        x=record["x"],
        standard_errors=record["stderr"],
        fun=record["fun"],
        nit=record["nit"],
        row_spans=record["row_spans"],
        data=record["data"],
        request=_decode_request(record["request"]),
        shapes=results.decode_shapes(record["parameter_shapes"]),
        fixed=record["fixed"],
        _results={index: decode_record(member) for index, member in record["results"]},
    )


def _encode_request(request: Request) -> Record:
    record = encode_start_bounds_and_fixed(request.start, request.bounds, request.fixed)
    record |= {"seed": int(request.seed), "options": results.encode_solver_options(request.options)}
    if isinstance(request, LikelihoodRequest):
        is_named = isinstance(request.method, str)
        method = request.method if is_named else encode_method(convert_to_method(request.method))
        return record | {"type": "mle", "cost": results.encode_cost(request.cost), "method": method}
    loss = request.loss and {
        "formula": encode_expression(request.loss.formula),
        "is_built_in": request.loss.is_built_in,
    }
    return record | {
        "type": "fit",
        "model": _encode_model(request.model),
        "absolute_sigma": request.has_known_errors,
        "loss": loss,
        "scale": None if request.scale is None else float(request.scale),
    }


def _decode_request(record: Record) -> Request:
    options = results.decode_solver_options(record["options"])
    arguments = record["start"], record["bounds"], record["fixed"], record["seed"], options
    if record["type"] == "mle":
        method = record["method"]
        method = method if isinstance(method, str) else decode_method(method)
        return LikelihoodRequest(results.decode_cost(record["cost"]), *arguments, method)
    loss = record["loss"] and RobustLoss(
        decode_expression(record["loss"]["formula"]), record["loss"]["is_built_in"]
    )
    model = _decode_model(record["model"])
    return FitRequest(model, *arguments, record["absolute_sigma"], loss, record["scale"])


CODECS = (
    Codec("mle", Estimate, _encode_estimate, _decode_estimate),
    Codec("fit", Fit, _encode_fit, _decode_fit),
    Codec("groups", Groups, _encode_groups, _decode_groups),
)
