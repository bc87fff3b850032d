package main

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/optstate/optstate/client"
)

const (
	hidden  = 32
	classes = 10
)

// network has one hidden layer of rectified units. Its gradient has the same form.
type network struct{ w1, b1, w2, b2 []float32 }

func zeroNetwork() network {
	return network{make([]float32, hidden*pixels), make([]float32, hidden), make([]float32, classes*hidden), make([]float32, classes)}
}

func randomNetwork() network {
	n, random := zeroNetwork(), rand.New(rand.NewPCG(1, 1))
	for _, weights := range [][]float32{n.w1, n.w2} {
		for i := range weights {
			weights[i] = float32(0.15 * random.NormFloat64())
		}
	}
	return n
}

func networkOf(t client.Tensors) network {
	return network{t["w1"].Float32s(), t["b1"].Float32s(), t["w2"].Float32s(), t["b2"].Float32s()}
}

func (n network) tensors() client.Tensors {
	return client.Tensors{
		"w1": client.NewTensor(n.w1, hidden, pixels), "b1": client.NewTensor(n.b1),
		"w2": client.NewTensor(n.w2, classes, hidden), "b2": client.NewTensor(n.b2),
	}
}

// forward returns the hidden activations and the probability of each class.
func (n network) forward(image []float32) (activations, probabilities []float32) {
	activations = affine(n.w1, n.b1, image)
	for i, a := range activations {
		activations[i] = max(a, 0)
	}
	return activations, softmax(affine(n.w2, n.b2, activations))
}

// gradient returns the gradient of the mean cross-entropy, and that loss.
func (n network) gradient(digits []digit) (g network, loss float64) {
	g = zeroNetwork()
	for _, d := range digits {
		activations, outputError := n.forward(d.image[:])
		loss -= math.Log(float64(outputError[d.label]))
		outputError[d.label]--
		hiddenError := make([]float32, hidden)
		for c := range outputError {
			outputError[c] /= float32(len(digits))
			for h, a := range activations {
				if a > 0 {
					hiddenError[h] += outputError[c] * n.w2[c*hidden+h]
				}
			}
		}
		accumulate(g.w2, g.b2, outputError, activations)
		accumulate(g.w1, g.b1, hiddenError, d.image[:])
	}
	return g, loss / float64(len(digits))
}

func (n network) accuracy(digits []digit) float64 {
	right := 0
	for _, d := range digits {
		if _, probabilities := n.forward(d.image[:]); probabilities[d.label] == slices.Max(probabilities) {
			right++
		}
	}
	return float64(right) / float64(len(digits))
}

func affine(weights, bias, input []float32) []float32 {
	output := slices.Clone(bias)
	for i := range output {
		for j, x := range input {
			output[i] += weights[i*len(input)+j] * x
		}
	}
	return output
}

// accumulate adds one example's part to the gradient of an affine layer.
func accumulate(weights, bias, outputError, input []float32) {
	for i, e := range outputError {
		bias[i] += e
		for j, x := range input {
			weights[i*len(input)+j] += e * x
		}
	}
}

func softmax(scores []float32) []float32 {
	top, sum := slices.Max(scores), float32(0)
	for i, score := range scores {
		scores[i] = float32(math.Exp(float64(score - top)))
		sum += scores[i]
	}
	for i := range scores {
		scores[i] /= sum
	}
	return scores
}
