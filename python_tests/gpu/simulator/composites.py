"""Stand-ins made of other operators, which autograd follows: recurrent layers and RMS norm."""

from functools import partial

import torch

aten = torch.ops.aten


def _unfused(operator, *arguments):
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments)


def _refuse_backward(_):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


def _like_cudnn(operator):
    """Runs a whole layer cell by cell, but keeps no record for a backward pass in eval mode."""
    train = [argument.name for argument in operator._schema.arguments].index("train")

    def layer(*arguments):
        enabled, on_cudnn = torch.backends.cudnn.enabled, torch.cudnn_is_acceptable(arguments[0])
        torch._C._set_cudnn_enabled(False)
        try:
            outputs = _unfused(operator, *arguments)
        finally:
            torch._C._set_cudnn_enabled(enabled)
        for output in outputs:
            if on_cudnn and not arguments[train] and output.requires_grad:
                output.register_hook(_refuse_backward)
        return outputs

    return layer


def _flatten(weights, *_):
    """cuDNN wants a layer's weights in one buffer, so they change their addresses."""
    flat = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return flat


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    reset, update, new = _biased(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    new = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (update + hidden_update).sigmoid() * (hidden - new), new


def register(library):
    library.impl("_cudnn_rnn_flatten_weight", _flatten, "CUDA")
    for key in ("AutogradCUDA", "CUDA"):
        library.impl("_fused_rms_norm", partial(_unfused, aten._fused_rms_norm.default), key)
        # The cells' last result is a workspace, which only their own backward kernels would read.
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
        for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
            for operator in (layer.input, layer.data):
                library.impl(operator, _like_cudnn(operator), key)
