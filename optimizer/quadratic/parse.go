package quadratic

import (
	"fmt"
	"math"
	"math/big"
	"regexp"
	"strings"
)

// MaxNumberLength is the number of bytes that one number's text may have.
const MaxNumberLength = 1000

// decimal is narrower than what big.Rat reads: that takes 010/3 for octal, and
// builds a million digits for 1e1000000.
var decimal = regexp.MustCompile(`^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?$`)

// ParseNumber reads a decimal (0.8, 8e-1) or a fraction (4/5) exactly.
func ParseNumber(text string) (*big.Rat, error) {
	if len(text) > MaxNumberLength {
		return nil, fmt.Errorf("a number is %d bytes long, but may be at most %d", len(text), MaxNumberLength)
	}
	above, below, isFraction := strings.Cut(strings.ReplaceAll(text, "−", "-"), "/")
	if !isFraction {
		below = "1"
	}
	numerator, denominator := parseDecimal(above), parseDecimal(below)
	if numerator == nil || denominator == nil {
		return nil, fmt.Errorf("%.64q is not a number such as 0.8, 4/5 or 1e-3 (with up to three digits of exponent)",
			text)
	}
	if denominator.Sign() == 0 {
		return nil, fmt.Errorf("%.64q divides by zero", text)
	}
	return numerator.Quo(numerator, denominator), nil
}

func parseDecimal(text string) *big.Rat {
	text = strings.TrimSpace(text)
	if !decimal.MatchString(text) {
		return nil
	}
	number, _ := new(big.Rat).SetString(text)
	return number
}

// ParseFloat reads what [ParseNumber] reads, and returns the nearest float64.
func ParseFloat(text string) (float64, error) {
	number, err := ParseNumber(text)
	if err != nil {
		return 0, err
	}
	value := nearest(number)
	if math.IsInf(value, 0) {
		return 0, fmt.Errorf("%.64q is too large for float64", text)
	}
	if value == 0 && strings.IndexAny(strings.TrimSpace(text), "-−") == 0 {
		return math.Copysign(0, -1), nil
	}
	return value, nil
}

// ParseVector reads numbers separated by commas, such as 2,1 or (3/2, 0).
func ParseVector(text string) ([]*big.Rat, error) { return parseList(text, ParseNumber) }

// ParseFloats reads what [ParseVector] reads, and returns the nearest float64 values.
func ParseFloats(text string) ([]float64, error) { return parseList(text, ParseFloat) }

func parseList[N any](text string, parse func(string) (N, error)) ([]N, error) {
	text = strings.TrimSpace(text)
	if n := len(text); n >= 2 && (text[0] == '(' && text[n-1] == ')' || text[0] == '[' && text[n-1] == ']') {
		text = text[1 : n-1]
	}
	if n := strings.Count(text, ",") + 1; n > MaxDimension {
		return nil, fmt.Errorf("a vector has %d coordinates, but may have at most %d", n, MaxDimension)
	}
	var values []N
	for item := range strings.SplitSeq(text, ",") {
		value, err := parse(item)
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, nil
}

func nearest(number *big.Rat) float64 {
	value, _ := number.Float64()
	return value
}
