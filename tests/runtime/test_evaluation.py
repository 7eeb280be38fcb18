import numpy as np

from symdescent.runtime.evaluation import Evaluation, ResidualEvaluation


def test_evaluation_names_the_parts_of_the_output():
    evaluation = Evaluation(np.arange(7.0), 2)
    assert (evaluation.value, evaluation.gradient.tolist()) == (0, [1, 2])
    assert evaluation.has_hessian
    assert evaluation.hessian.tolist() == [[3, 4], [5, 6]]
    assert not Evaluation(np.arange(3.0), 2).has_hessian


def test_jacobian_has_one_row_per_residual():
    residuals, jacobian = ResidualEvaluation.from_output(np.arange(9.0), 2)
    assert residuals.tolist() == [0, 1, 2]
    assert jacobian.tolist() == [[3, 6], [4, 7], [5, 8]]
