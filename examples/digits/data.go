package main

import (
	"bytes"
	"compress/gzip"
	_ "embed"
	"encoding/csv"
	"math/rand/v2"
	"strconv"
)

// The test set of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak
// (UCI Machine Learning Repository).
//
//go:embed digits.csv.gz
var digitsFile []byte

const (
	pixels    = 64
	maxInk    = 16
	batchSize = 32
)

type digit struct {
	image [pixels]float32
	label int
}

// loadDigits holds out every fifth digit.
func loadDigits() (train, test []digit, err error) {
	file, err := gzip.NewReader(bytes.NewReader(digitsFile))
	if err != nil {
		return nil, nil, err
	}
	rows, err := csv.NewReader(file).ReadAll()
	if err != nil {
		return nil, nil, err
	}
	for i, row := range rows {
		var d digit
		for j, field := range row {
			value, err := strconv.Atoi(field)
			if err != nil {
				return nil, nil, err
			}
			if j < pixels {
				d.image[j] = float32(value) / maxInk
			} else {
				d.label = value
			}
		}
		if i%5 == 0 {
			test = append(test, d)
		} else {
			train = append(train, d)
		}
	}
	return train, test, nil
}

// batch depends on the step alone, so a resumed trainer needs no state of its own.
func batch(digits []digit, step uint64) []digit {
	random := rand.New(rand.NewPCG(step, 0))
	chosen := make([]digit, batchSize)
	for i := range chosen {
		chosen[i] = digits[random.IntN(len(digits))]
	}
	return chosen
}
