"""One small function per theorem: numbers in, numbers out. Information is in nats."""

# ruff: noqa: F403, F405
from mitrain.bounds.annealed import *
from mitrain.bounds.cmi import *
from mitrain.bounds.information import *
from mitrain.bounds.kl import *
from mitrain.bounds.leave_out import *
from mitrain.bounds.posterior import *
from mitrain.bounds.teachers import *
from mitrain.bounds.vc import *

__all__ = [
    "annealed_bound",
    "annealed_risk",
    "bernstein_expected",
    "bernstein_probable",
    "catoni",
    "catoni_single_draw",
    "clipped_steps",
    "cmi_fast_rate",
    "cmi_interpolating",
    "cmi_kl",
    "cmi_linear",
    "cmi_root",
    "cmi_second_moment",
    "coded_model",
    "compression_cmi",
    "conditional_bernstein",
    "conditional_pac_bayes",
    "gaussian_mean_bound",
    "gibbs_draw_bound",
    "gibbs_gap",
    "gibbs_oracle",
    "gradient_variance",
    "guess_and_check_bound",
    "hold_out",
    "individual_sample",
    "inverse_dual",
    "kl_inverse",
    "leave_out_kl",
    "leave_out_root",
    "leave_out_second_moment",
    "mcallester",
    "monte_carlo_risk",
    "noisy_steps_information",
    "occam_kl",
    "output_noise_information",
    "pac_bayes_kl",
    "pac_bayes_relaxed",
    "private_cmi",
    "private_prior",
    "psi_expected_gap",
    "psi_gap",
    "rademacher_gap",
    "risk_from_annealed",
    "safe_log_z",
    "sgld_by_example",
    "sub_gamma_expected_gap",
    "sub_gamma_gap",
    "sub_gaussian_gap",
    "teacher_bound",
    "teacher_oracle",
    "teacher_sample_size",
    "unexpected_bernstein",
    "vc_cmi",
    "vc_gap",
    "xu_raginsky",
]
