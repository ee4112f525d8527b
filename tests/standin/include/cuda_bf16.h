#pragma once

struct __nv_bfloat16 { unsigned short bits; };

inline float __bfloat162float(__nv_bfloat16 narrow) {
    return __builtin_bit_cast(float, unsigned(narrow.bits) << 16);
}

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
    unsigned bits = __builtin_bit_cast(unsigned, value);
    return {(unsigned short)(value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}
