// The Python module. It takes addresses as integers; native.py checks the tensors behind them.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <string.h>

#include "kernels.h"
#include "lanes.h"
#include "latent.h"
#include "mamba.h"

#define MATRIX_FORMAT "(O&O&illp(iplO&))"
#define MATRIX_FIELDS(m)                                                                         \
    ADDRESS((m).panels), ADDRESS((m).bias), &(m).dtype, &(m).out_size, &(m).in_size, &(m).gated, \
        &(m).quantization.kind, &(m).quantization.has_zeros, &(m).quantization.group_size,       \
        ADDRESS((m).quantization.input_order)
#define POOL_FORMAT "(O&illllll)"
#define POOL_FIELDS(p)                                                                      \
    ADDRESS((p).memory), &(p).dtype, &(p).pages, &(p).kv_heads, &(p).layers, &(p).page_size, \
        &(p).head_dim, &(p).layer
#define ROWS_FORMAT "(O&O&O&ll)"
#define ROWS_FIELDS(a)                                                                       \
    ADDRESS((a).row_starts), ADDRESS((a).context_tokens), ADDRESS((a).page_tables), &(a).rows, \
        &(a).table_pages
#define KEY_BIAS_FORMAT "(O&il)"
#define KEY_BIAS_FIELDS(b) ADDRESS((b).table), &(b).dtype, &(b).positions
#define CACHE_FORMAT "(O&illll)"
#define CACHE_FIELDS(c) \
    ADDRESS((c).memory), &(c).dtype, &(c).pages, &(c).page_stride_bytes, &(c).page_size, &(c).dim
#define LATENT_BATCH_FORMAT "(" CACHE_FORMAT "O&ll" ROWS_FORMAT ")"
#define LATENT_BATCH_FIELDS(b) \
    CACHE_FIELDS((b).cache), ADDRESS((b).queries), &(b).tokens, &(b).heads, ROWS_FIELDS(b)
#define ADDRESS(pointer) to_address, &(pointer)

#define WITHOUT_GIL(statement) \
    Py_BEGIN_ALLOW_THREADS statement; \
    Py_END_ALLOW_THREADS

static int to_address(PyObject *number, void *pointer) {
    void *address = PyLong_AsVoidPtr(number);
    memcpy(pointer, &address, sizeof address);
    return address || !PyErr_Occurred();
}

static int to_team(PyObject *capsule, void *team) {
    return (*(Team **)team = PyCapsule_GetPointer(capsule, NULL)) != NULL;
}

static PyObject *result(Status status, const char *out_of_range) {
    if (status == OUT_OF_MEMORY) return PyErr_NoMemory();
    if (status == OUT_OF_RANGE) return PyErr_Format(PyExc_IndexError, "%s", out_of_range);
    Py_RETURN_NONE;
}

static PyObject *py_cpu_is_supported(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(CPU_IS_SUPPORTED);
}

static PyObject *py_packed_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    Matrix matrix;
    if (!PyArg_ParseTuple(args, MATRIX_FORMAT, MATRIX_FIELDS(matrix))) return NULL;
    return PyLong_FromLong(packed_bytes(&matrix));
}

static void stop_team(PyObject *capsule) { team_stop(PyCapsule_GetPointer(capsule, NULL)); }

static PyObject *py_start_team(PyObject *Py_UNUSED(module), PyObject *args) {
    int threads;
    if (!PyArg_ParseTuple(args, "i", &threads)) return NULL;
    if (threads < 1) return PyErr_Format(PyExc_ValueError, "threads is %d, below 1", threads);
    Team *team = team_start(threads);
    if (!team) return errno == ENOMEM ? PyErr_NoMemory() : PyErr_SetFromErrno(PyExc_OSError);
    PyObject *capsule = PyCapsule_New(team, NULL, stop_team);
    if (!capsule) team_stop(team);
    return capsule;
}

static PyObject *py_pack(PyObject *Py_UNUSED(module), PyObject *args) {
    Team *team;
    Matrix matrix;
    Unpacked weight;
    if (!PyArg_ParseTuple(args, "O&" MATRIX_FORMAT "O&O&O&", to_team, &team, MATRIX_FIELDS(matrix),
                          ADDRESS(weight.values), ADDRESS(weight.scales), ADDRESS(weight.zeros)))
        return NULL;
    WITHOUT_GIL(pack(team, &matrix, &weight));
    Py_RETURN_NONE;
}

static PyObject *py_embed(PyObject *Py_UNUSED(module), PyObject *args) {
    Matrix table;
    const int64_t *token_ids;
    int64_t tokens;
    float *out;
    Status status;
    if (!PyArg_ParseTuple(args, MATRIX_FORMAT "O&O&l", MATRIX_FIELDS(table), ADDRESS(token_ids),
                          ADDRESS(out), &tokens))
        return NULL;
    WITHOUT_GIL(status = embed(&table, token_ids, tokens, out));
    return result(status, "a token id is outside the vocabulary");
}

static PyObject *py_linear(PyObject *Py_UNUSED(module), PyObject *args) {
    Team *team;
    Linear call;
    Status status;
    if (!PyArg_ParseTuple(args, "O&" MATRIX_FORMAT "O&O&O&li", to_team, &team,
                          MATRIX_FIELDS(call.matrix), ADDRESS(call.x), ADDRESS(call.residual),
                          ADDRESS(call.out), &call.tokens, &call.activation))
        return NULL;
    WITHOUT_GIL(status = linear(team, &call));
    return result(status, NULL);
}

static PyObject *py_rms_norm(PyObject *Py_UNUSED(module), PyObject *args) {
    Team *team;
    Norm call;
    if (!PyArg_ParseTuple(args, "O&O&O&O&llf", to_team, &team, ADDRESS(call.x),
                          ADDRESS(call.weight), ADDRESS(call.out), &call.tokens, &call.size,
                          &call.eps))
        return NULL;
    WITHOUT_GIL(rms_norm(team, &call));
    Py_RETURN_NONE;
}

static PyObject *py_rotate_and_store(PyObject *Py_UNUSED(module), PyObject *args) {
    Team *team;
    Rotate call;
    Status status;
    if (!PyArg_ParseTuple(args, "O&" POOL_FORMAT "O&O&O&O&O&ll(O&O&f)p", to_team, &team,
                          POOL_FIELDS(call.pool), ADDRESS(call.qkv), ADDRESS(call.queries),
                          ADDRESS(call.cos), ADDRESS(call.sin), ADDRESS(call.slots), &call.tokens,
                          &call.heads, ADDRESS(call.query_weight), ADDRESS(call.key_weight),
                          &call.eps, &call.is_normed))
        return NULL;
    WITHOUT_GIL(status = rotate_and_store(team, &call));
    return result(status, "a slot is outside the pool");
}

static PyObject *py_attend(PyObject *Py_UNUSED(module), PyObject *args) {
    Team *team;
    Attention call;
    Status status;
    if (!PyArg_ParseTuple(args, "O&" POOL_FORMAT "O&O&" ROWS_FORMAT "llO&fp" KEY_BIAS_FORMAT,
                          to_team, &team, POOL_FIELDS(call.pool), ADDRESS(call.queries),
                          ADDRESS(call.out), ROWS_FIELDS(call), &call.heads, &call.window_tokens,
                          ADDRESS(call.sinks), &call.softcap, &call.chunked,
                          KEY_BIAS_FIELDS(call.key_bias)))
        return NULL;
    WITHOUT_GIL(status = attend(team, &call));
    return result(status, "a page is outside the pool");
}

static PyObject *py_matrix(PyObject *Py_UNUSED(module), PyObject *args) {
    Matrix matrix = {0};
    if (!PyArg_ParseTuple(args, MATRIX_FORMAT, MATRIX_FIELDS(matrix))) return NULL;
    return PyBytes_FromStringAndSize((const char *)&matrix, sizeof matrix);
}

static PyObject *py_grouped_linear(PyObject *Py_UNUSED(module), PyObject *args) {
    Team *team;
    GroupedLinear call;
    Py_ssize_t matrices_bytes;
    Status status;
    if (!PyArg_ParseTuple(args, "O&y#O&O&O&O&lli", to_team, &team, &call.matrices, &matrices_bytes,
                          ADDRESS(call.x), ADDRESS(call.chosen), ADDRESS(call.shares),
                          ADDRESS(call.out), &call.tokens, &call.experts_per_token,
                          &call.activation))
        return NULL;
    call.experts = matrices_bytes / sizeof(Matrix);
    WITHOUT_GIL(status = grouped_linear(team, &call));
    return result(status, "a chosen expert is outside the bank");
}

static PyObject *py_mix_delta(PyObject *Py_UNUSED(module), PyObject *args) {
    Team *team;
    Delta call;
    DeltaWeights *weights = &call.weights;
    DeltaHead *head = &weights->head;
    Status status;
    if (!PyArg_ParseTuple(args, "O&((llll)lO&O&O&O&f)(O&lll)O&O&O&O&l", to_team, &team,
                          &head->group, &head->key_dim, &head->value_dim, &head->conv_tokens,
                          &weights->heads, ADDRESS(weights->conv), ADDRESS(weights->decay_rate),
                          ADDRESS(weights->step_bias), ADDRESS(weights->norm), &weights->norm_eps,
                          ADDRESS(call.pool), &call.pages, &call.layers, &call.layer,
                          ADDRESS(call.projected), ADDRESS(call.out), ADDRESS(call.row_starts),
                          ADDRESS(call.state_pages), &call.rows))
        return NULL;
    WITHOUT_GIL(status = mix_delta(team, &call));
    return result(status, "a page is outside the pool");
}

static PyObject *py_mix_mamba(PyObject *Py_UNUSED(module), PyObject *args) {
    Team *team;
    Mamba call;
    MambaWeights *weights = &call.weights;
    MambaGroup *group = &weights->group;
    Status status;
    if (!PyArg_ParseTuple(args, "O&((llll)lO&O&O&O&O&O&f)(O&lll)O&O&O&O&l", to_team, &team,
                          &group->heads, &group->head_dim, &group->state_dim, &group->conv_tokens,
                          &weights->groups, ADDRESS(weights->conv), ADDRESS(weights->conv_bias),
                          ADDRESS(weights->decay_rate), ADDRESS(weights->step_bias),
                          ADDRESS(weights->skip), ADDRESS(weights->norm), &weights->norm_eps,
                          ADDRESS(call.pool), &call.pages, &call.layers, &call.layer,
                          ADDRESS(call.projected), ADDRESS(call.out), ADDRESS(call.row_starts),
                          ADDRESS(call.state_pages), &call.rows))
        return NULL;
    WITHOUT_GIL(status = mix_mamba(team, &call));
    return result(status, "a page is outside the pool");
}

static PyObject *py_multiply_heads(PyObject *Py_UNUSED(module), PyObject *args) {
    Team *team;
    Linear call = {0};
    int64_t heads;
    if (!PyArg_ParseTuple(args, "O&" MATRIX_FORMAT "O&O&ll", to_team, &team,
                          MATRIX_FIELDS(call.matrix), ADDRESS(call.x), ADDRESS(call.out),
                          &call.tokens, &heads))
        return NULL;
    WITHOUT_GIL(multiply_heads(team, &call, heads));
    Py_RETURN_NONE;
}

static PyObject *py_store_latent(PyObject *Py_UNUSED(module), PyObject *args) {
    LatentCache cache;
    const float *values;
    const int64_t *slots;
    int64_t tokens;
    Status status;
    if (!PyArg_ParseTuple(args, CACHE_FORMAT "O&O&l", CACHE_FIELDS(cache), ADDRESS(values),
                          ADDRESS(slots), &tokens))
        return NULL;
    WITHOUT_GIL(status = store_latent(&cache, values, slots, tokens));
    return result(status, "a slot is outside the pool");
}

static PyObject *py_select_keys(PyObject *Py_UNUSED(module), PyObject *args) {
    Team *team;
    Selection call;
    Status status;
    if (!PyArg_ParseTuple(args, "O&" LATENT_BATCH_FORMAT "O&O&l", to_team, &team,
                          LATENT_BATCH_FIELDS(call.batch), ADDRESS(call.weights),
                          ADDRESS(call.selected), &call.count))
        return NULL;
    WITHOUT_GIL(status = select_keys(team, &call));
    return result(status, "a page is outside the pool");
}

static PyObject *py_attend_latent(PyObject *Py_UNUSED(module), PyObject *args) {
    Team *team;
    LatentAttention call;
    Status status;
    if (!PyArg_ParseTuple(args, "O&" LATENT_BATCH_FORMAT "O&llfO&", to_team, &team,
                          LATENT_BATCH_FIELDS(call.batch), ADDRESS(call.selected), &call.count,
                          &call.value_dim, &call.scale, ADDRESS(call.out)))
        return NULL;
    WITHOUT_GIL(status = attend_latent(team, &call));
    return result(status, "a page is outside the pool, or a selected position outside the context");
}

static PyObject *py_dense_layer(PyObject *Py_UNUSED(module), PyObject *args) {
    DenseLayer layer = {0};
    if (!PyArg_ParseTuple(args,
                          "O&O&" MATRIX_FORMAT MATRIX_FORMAT MATRIX_FORMAT MATRIX_FORMAT "O&O&fi"
                          KEY_BIAS_FORMAT,
                          ADDRESS(layer.attention_norm), ADDRESS(layer.mlp_norm),
                          MATRIX_FIELDS(layer.qkv), MATRIX_FIELDS(layer.output),
                          MATRIX_FIELDS(layer.gate_up), MATRIX_FIELDS(layer.down),
                          ADDRESS(layer.query_weight), ADDRESS(layer.key_weight), &layer.eps,
                          &layer.activation, KEY_BIAS_FIELDS(layer.key_bias)))
        return NULL;
    return PyBytes_FromStringAndSize((const char *)&layer, sizeof layer);
}

static PyObject *py_run_dense_stack(PyObject *Py_UNUSED(module), PyObject *args) {
    Team *team;
    DenseStack call = {0};
    Rotate *rotate = &call.rotate;
    Attention *attention = &call.attention;
    Py_ssize_t layers_bytes;
    Status status;
    if (!PyArg_ParseTuple(args, "O&y#" POOL_FORMAT "O&O&O&O&ll" ROWS_FORMAT, to_team, &team,
                          &call.layers, &layers_bytes, POOL_FIELDS(rotate->pool), ADDRESS(call.x),
                          ADDRESS(rotate->cos), ADDRESS(rotate->sin), ADDRESS(rotate->slots),
                          &rotate->tokens, &rotate->heads, ROWS_FIELDS(*attention)))
        return NULL;
    if ((size_t)layers_bytes != rotate->pool.layers * sizeof(DenseLayer))
        return PyErr_Format(PyExc_ValueError, "the pool has another number of layers");
    attention->pool = rotate->pool;
    attention->heads = rotate->heads;
    WITHOUT_GIL(status = run_dense_stack(team, &call));
    return result(status, "a page is outside the pool");
}

static PyMethodDef methods[] = {
    {"cpu_is_supported", py_cpu_is_supported, METH_NOARGS, NULL},
    {"packed_bytes", py_packed_bytes, METH_VARARGS, NULL},
    {"start_team", py_start_team, METH_VARARGS, NULL},
    {"pack", py_pack, METH_VARARGS, NULL},
    {"embed", py_embed, METH_VARARGS, NULL},
    {"linear", py_linear, METH_VARARGS, NULL},
    {"rms_norm", py_rms_norm, METH_VARARGS, NULL},
    {"rotate_and_store", py_rotate_and_store, METH_VARARGS, NULL},
    {"attend", py_attend, METH_VARARGS, NULL},
    {"matrix", py_matrix, METH_VARARGS, NULL},
    {"grouped_linear", py_grouped_linear, METH_VARARGS, NULL},
    {"mix_delta", py_mix_delta, METH_VARARGS, NULL},
    {"mix_mamba", py_mix_mamba, METH_VARARGS, NULL},
    {"multiply_heads", py_multiply_heads, METH_VARARGS, NULL},
    {"store_latent", py_store_latent, METH_VARARGS, NULL},
    {"select_keys", py_select_keys, METH_VARARGS, NULL},
    {"attend_latent", py_attend_latent, METH_VARARGS, NULL},
    {"dense_layer", py_dense_layer, METH_VARARGS, NULL},
    {"run_dense_stack", py_run_dense_stack, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kernels", .m_methods = methods};

#if LANES == 8
PyMODINIT_FUNC PyInit__avx2(void) { return PyModuleDef_Init(&definition); }
#else
PyMODINIT_FUNC PyInit__avx512(void) { return PyModuleDef_Init(&definition); }
#endif
