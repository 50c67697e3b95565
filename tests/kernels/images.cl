// For each kind of image, kernels that copy every pixel to or from a buffer of 4-vectors.
#define X get_global_id(0)
#define Y get_global_id(1)
#define Z get_global_id(2)
#define INDEX ((Z * get_global_size(1) + Y) * get_global_size(0) + X)

#define GET(name, kind, place, T, suffix) \
    __kernel void get_##name(__read_only kind image, __global T *out) \
    { out[INDEX] = read_image##suffix(image, place); }
#define PUT(name, kind, place, T, suffix) \
    __kernel void put_##name(__write_only kind image, __global const T *in) \
    { write_image##suffix(image, place, in[INDEX]); }
#define BOTH(name, kind, place, T, suffix) \
    GET(name, kind, place, T, suffix) PUT(name, kind, place, T, suffix)

BOTH(image1d_t, image1d_t, (int)X, float4, f)
BOTH(image1d_buffer_t, image1d_buffer_t, (int)X, float4, f)
BOTH(image1d_array_t, image1d_array_t, (int2)(X, Y), float4, f)
BOTH(image2d_t, image2d_t, (int2)(X, Y), float4, f)
BOTH(image2d_array_t, image2d_array_t, (int4)(X, Y, Z, 0), float4, f)
GET(image3d_t, image3d_t, (int4)(X, Y, Z, 0), float4, f)
#ifdef cl_khr_3d_image_writes
#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
PUT(image3d_t, image3d_t, (int4)(X, Y, Z, 0), float4, f)
#endif
GET(signed, image2d_t, (int2)(X, Y), int4, i)
GET(unsigned, image2d_t, (int2)(X, Y), uint4, ui)
