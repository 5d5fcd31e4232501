from .check import check_model as check_model
from .measures import AttentionScores as AttentionScores
from .measures import attention_scores as attention_scores
from .measures import cosine_distance as cosine_distance
from .measures import relative_attention as relative_attention
from .settings import Grounding as Grounding
from .spans import find_label as find_label
