from .comparison import compare_samplers as compare_samplers
