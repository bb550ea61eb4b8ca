"""scikit-learn's estimators, on mvjax's functions.

They take the same arguments. docs/migration.md lists what they refuse, and where results differ.

>>> from mvjax.estimators import LinearDiscriminantAnalysis
>>> LinearDiscriminantAnalysis().fit(X, y).score(X, y)
0.98
"""

from mvjax.estimators._centroid import NearestCentroid
from mvjax.estimators._covariance import OAS, EmpiricalCovariance, LedoitWolf
from mvjax.estimators._discrete import BernoulliNB, CategoricalNB
from mvjax.estimators._discriminant_analysis import (
    LinearDiscriminantAnalysis,
    QuadraticDiscriminantAnalysis,
)
from mvjax.estimators._gaussian_discriminant import GaussianDiscriminant, GaussianDiscriminantCV
from mvjax.estimators._gaussian_nb import GaussianNB
from mvjax.estimators._impute import GaussianImputer
from mvjax.estimators._mixture import GaussianMixture
from mvjax.estimators._regression import LinearRegression, Ridge
from mvjax.estimators._ridge_cv import RidgeCV

__all__ = [
    "OAS",
    "BernoulliNB",
    "CategoricalNB",
    "EmpiricalCovariance",
    "GaussianDiscriminant",
    "GaussianDiscriminantCV",
    "GaussianImputer",
    "GaussianMixture",
    "GaussianNB",
    "LedoitWolf",
    "LinearDiscriminantAnalysis",
    "LinearRegression",
    "NearestCentroid",
    "QuadraticDiscriminantAnalysis",
    "Ridge",
    "RidgeCV",
]
