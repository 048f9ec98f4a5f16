! Through mpif.h: a ring, a reduction in place, and an operator and an
! attribute whose callbacks are in Fortran.
      program legacy
      implicit none
      include 'mpif.h'
      integer rank, n, got, total, key, copy, op, e
      external add_one
      integer status(MPI_STATUS_SIZE)
      integer(kind=MPI_ADDRESS_KIND) value
      logical found
      call MPI_Init(e)
      call MPI_Comm_rank(MPI_COMM_WORLD, rank, e)
      call MPI_Comm_size(MPI_COMM_WORLD, n, e)
      call MPI_Sendrecv(rank, 1, MPI_INTEGER, mod(rank + 1, n), 4,
     &    got, 1, MPI_INTEGER, MPI_ANY_SOURCE, MPI_ANY_TAG,
     &    MPI_COMM_WORLD, status, e)
      if (got /= mod(rank + n - 1, n)) stop 1
      if (status(MPI_SOURCE) /= got .or. status(MPI_TAG) /= 4) stop 2
      total = rank
      call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM,
     &    MPI_COMM_WORLD, e)
      if (total /= n * (n - 1) / 2) stop 3
      total = rank
      call MPI_Op_create(add_one, .true., op, e)
      call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, op,
     &    MPI_COMM_WORLD, e)
      if (total /= n * (n - 1) / 2 + n - 1) stop 6
      call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, value, found,
     &    e)
      if (.not. found .or. value < 32767 .or. value > huge(n)) stop 4
      value = 77
      call MPI_Comm_create_keyval(MPI_COMM_DUP_FN,
     &    MPI_COMM_NULL_DELETE_FN, key, value, e)
      call MPI_Comm_set_attr(MPI_COMM_WORLD, key, value, e)
      call MPI_Comm_dup(MPI_COMM_WORLD, copy, e)
      value = 0
      call MPI_Comm_get_attr(copy, key, value, found, e)
      if (.not. found .or. value /= 77) stop 5
      call MPI_Finalize(e)
      if (rank == 0) print '(a)', 'passed'
      end

      subroutine add_one(first, then, count, datatype)
      integer count, datatype, first(count), then(count)
      then = first + then + 1
      end
