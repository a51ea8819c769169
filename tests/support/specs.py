"""Spec lines for the models of `tests.support.models`."""

DP = "input ** (dp, ...)\n"
TP = {
    "mlp": "param **.up.weight (tp, _)\nparam **.down.weight (_, tp)\n",
    "llama": "param **.{q,k,v,gate,up}_proj.weight (tp, _)\nparam **.{o,down}_proj.weight (_, tp)\n",
    "gpt2": "param **.{c_attn,c_fc}.weight (_, tp)\nparam **.c_proj.weight (tp, _)\n",
    "transformer": "param **.{in_proj_weight,linear1.weight} (tp, _)\n"
    "param **.{out_proj,linear2}.weight (_, tp)\n",
}
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"]
