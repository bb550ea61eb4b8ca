"""The effect of leaving out each feature alone, under each row's own classes.

With P = Σ⁻¹ and u = x − m, feature j given the others is normal, with precision Pⱼⱼ and the
standardised residual rⱼ = (Pu)ⱼ/√Pⱼⱼ. So it adds rⱼ² to the squared distance, and
log √Pⱼⱼ − rⱼ²/2 and a constant to the log-density. One solve a row serves every feature.
"""

from mvjax._src.ops.feature_effects import reference, xla
from mvjax._src.ops.feature_effects.reference import Normals
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["Normals", "feature_effects"]

feature_effects = Pass("feature_effects", reference.run, xla.run)
