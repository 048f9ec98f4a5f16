/* The predefined reductions that tagwire has no operator for. They are in C because Rust has no `long double`. */
#include <float.h>
#include <stddef.h>
#include <string.h>

/* As `Arithmetic` in kernels.rs. */
enum { SUM, PRODUCT, MIN, MAX };

/* Defines a function that runs STEP on each pair of elements, `a` from `ours` and `b` from `theirs`, and keeps `a`.
 * The elements are packed, and need not be aligned. */
#define KERNEL(NAME, TYPE, STEP)                                                  \
    void tagwire_##NAME(int op, char *ours, const char *theirs, size_t bytes) {   \
        for (size_t at = 0; at + sizeof(TYPE) <= bytes; at += sizeof(TYPE)) {     \
            TYPE a, b;                                                            \
            memcpy(&a, ours + at, sizeof a);                                      \
            memcpy(&b, theirs + at, sizeof b);                                    \
            STEP;                                                                 \
            memcpy(ours + at, &a, sizeof a);                                      \
        }                                                                         \
    }

#define REAL(NAME, TYPE) KERNEL(NAME, TYPE, a = op == SUM ? a + b : op == PRODUCT ? a * b : (op == MIN) == (b < a) ? b : a)

#define COMPLEX(NAME, PART)                                                        \
    typedef struct { PART re, im; } NAME;                                          \
    KERNEL(NAME, NAME, a = op == SUM ? ((NAME){a.re + b.re, a.im + b.im})          \
                                     : ((NAME){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}))

/* The least or greatest value, with the lowest index that has it. */
#define PAIR(NAME, VALUE, INDEX)                                                   \
    typedef struct __attribute__((packed)) { VALUE value; INDEX index; } NAME;     \
    KERNEL(NAME, NAME, if (b.value == a.value ? b.index < a.index : op == MIN ? b.value < a.value : b.value > a.value) a = b)

#if LDBL_MANT_DIG == 113
typedef long double quad;
#else
typedef __float128 quad;
#endif

REAL(long_double, long double)
REAL(real_16, quad)
COMPLEX(float_complex, float)
COMPLEX(double_complex, double)
COMPLEX(long_double_complex, long double)
COMPLEX(complex_32, quad)
PAIR(short_int, short, int)
PAIR(int_int, int, int)
PAIR(long_int, long, int)
PAIR(float_int, float, int)
PAIR(double_int, double, int)
PAIR(long_double_int, long double, int)
PAIR(float_float, float, float)
PAIR(double_double, double, double)
