//go:build !linux

package shm

import "errors"

func Offer(int) (*Region, string, error) { return nil, "", errors.ErrUnsupported }

func Fetch(string, int) (*Region, error) { return nil, errors.ErrUnsupported }

func Borrow(bool) (*Loan, string, error) { return nil, "", errors.ErrUnsupported }

func Lend(string, int) (*Region, error) { return nil, errors.ErrUnsupported }

func (r *Region) forget() {}
