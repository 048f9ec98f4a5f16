/* Prints the bounds and a digest of the packed bytes of many nested datatypes. Any two MPI libraries must print the same. */
#include <mpi.h>
#include <stdio.h>

enum { ROOM = 1 << 22 };
static unsigned char memory[2 * ROOM], packed[ROOM];
/* MPICH counts an empty block of such a datatype into its true bounds. */
static int has_darray;

/* From `low` to `high`. */
static int draw(int low, int high) {
    static unsigned long state = 1;
    state = state * 6364136223846793005UL + 1442695040888963407UL;
    return low + (int)((state >> 33) % (high - low + 1));
}

static MPI_Datatype nested(int depth) {
    MPI_Datatype basic[] = {MPI_CHAR, MPI_SHORT, MPI_INT, MPI_DOUBLE, MPI_DOUBLE_INT}, old, new;
    if (depth == 0) return basic[draw(0, 4)];
    old = nested(depth - 1);
    int a = draw(1, 3), b = draw(1, 3), c = draw(1, 3), step = draw(-4, 4), order = draw(0, 1) ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    MPI_Aint lb, extent;
    MPI_Type_get_extent(old, &lb, &extent);
    switch (draw(0, 7)) {
    case 0: MPI_Type_contiguous(a, old, &new); break;
    case 1: MPI_Type_vector(a, b, step, old, &new); break;
    case 2: MPI_Type_create_hvector(a, b, 8 * step, old, &new); break;
    case 3: MPI_Type_indexed(2, (int[]){a, b}, (int[]){step, c}, old, &new); break;
    case 4: MPI_Type_create_resized(old, 8 * step, 8 * (extent / 8 + a), &new); break;
    case 5: MPI_Type_create_subarray(2, (int[]){a + b, c + 1}, (int[]){a, c}, (int[]){b, 1}, order, old, &new); break;
    case 6:
        has_darray = 1;
        MPI_Type_create_darray(4, c, 2, (int[]){4 + a, 3 + b}, (int[]){MPI_DISTRIBUTE_CYCLIC, MPI_DISTRIBUTE_BLOCK},
                               (int[]){b, MPI_DISTRIBUTE_DFLT_DARG}, (int[]){2, 2}, order, old, &new);
        break;
    default:
        /* Libraries differ on structures in which only some fields have set bounds, so these have two of one datatype. */
        MPI_Type_create_struct(2, (int[]){a, b}, (MPI_Aint[]){8 * step, 8 * c}, (MPI_Datatype[]){old, old}, &new);
    }
    return new;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    for (int i = 0; i < 2 * ROOM; i++) memory[i] = draw(0, 255);
    for (int i = 0; i < 600; i++) {
        MPI_Datatype type = nested(1 + i % 3);
        MPI_Aint lb, extent, true_lb, true_extent;
        int len = 0;
        unsigned digest = 0;
        MPI_Type_commit(&type);
        MPI_Type_get_extent(type, &lb, &extent);
        MPI_Type_get_true_extent(type, &true_lb, &true_extent);
        if (has_darray) true_lb = true_extent = has_darray = 0;
        MPI_Type_size(type, &len);
        len *= 2;
        MPI_Sendrecv(memory + ROOM, 2, type, 0, 0, packed, len, MPI_PACKED, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
        for (int at = 0; at < len; at++) digest = 31 * digest + packed[at];
        printf("%d: %ld+%ld %ld+%ld %d %x\n", i, lb, extent, true_lb, true_extent, len, digest);
    }
    return MPI_Finalize();
}
