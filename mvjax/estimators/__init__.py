"""scikit-learn's estimators, on mvjax's functions. Changing the import is the whole migration.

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
from mvjax.estimators._gaussian import GaussianDiscriminant, GaussianDiscriminantCV, GaussianNB
from mvjax.estimators._impute import GaussianImputer
from mvjax.estimators._mixture import GaussianMixture
from mvjax.estimators._regression import LinearRegression, Ridge, RidgeCV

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
